"""Fetching and committing with librdkafka's consumer, for the worker and the reinjector."""

from collections.abc import Iterator

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from babelqueue.exceptions import ConsumerLostError

CHECK_COMMITS_EVERY = 2.0
"""How often an idle consumer calls `require_commits`."""
_READ_SECONDS = 5.0


def fetch(client: Consumer, limit: int, wait: float) -> Iterator[Message]:
    """Wait for one record, then add only what is prefetched, which bounds the bytes."""
    first = client.poll(wait)
    messages = [] if first is None else [*reversed(client.consume(limit - 1, 0)), first]
    # Popping frees each record once it is used. Kept, its headers slow the garbage collector.
    return (messages.pop() for _ in range(len(messages)))


def commit_offsets(client: Consumer, offsets: list[TopicPartition]) -> KafkaError | None:
    """Wait for a commit, and return its first error."""
    try:
        results = client.commit(offsets=offsets, asynchronous=False) if offsets else []
    except KafkaException as failure:
        error: KafkaError = failure.args[0]
        return error
    return next((each.error for each in results if each.error is not None), None)


def read_commits(client: Consumer, partitions: list[TopicPartition]) -> list[TopicPartition]:
    """The offset is negative where the group has no commit."""
    commits = client.committed(partitions, _READ_SECONDS) if partitions else []
    for commit in commits:
        if commit.error is not None:
            raise KafkaException(commit.error)
    return commits


def require_commits(client: Consumer, partitions: list[TopicPartition]) -> None:
    """Raise if a commit is gone, as when its topic is deleted, so that reading starts afresh."""
    if any(commit.offset < 0 for commit in read_commits(client, partitions)):
        raise ConsumerLostError("the topic or the group's offsets were deleted")
