"""Reads what a group has not consumed of a topic, without joining the group."""

import time
from collections.abc import Container, Iterator

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from babelqueue.core.closing import Closeable
from babelqueue.core.forks import keep_after_fork
from babelqueue.transports.kafka.clients import commit_offsets, fetch
from babelqueue.transports.kafka.commit_metadata import Unsettled, decode
from babelqueue.transports.kafka.errors import MISSING_TOPIC, NO_COORDINATOR, NO_LEADER
from babelqueue.transports.kafka.records import GROUP_HEADER, headers_of, is_for_another_group
from babelqueue.transports.kafka.settings import Settings

_FETCH_RECORDS = 1_000
_RETRY_SECONDS = 0.1
_SAMPLE_RECORDS = 20_000
_SAMPLE_BYTES = 16 * 2**20

Offsets = dict[int, range]
"""By partition."""
Place = tuple[int, int]
"""A partition and an offset."""


class Reader(Closeable):
    """Starts from the commits of `committing_group`, and raises `KafkaException`."""

    def __init__(self, settings: Settings, committing_group: str) -> None:
        self._settings = settings
        self._group = settings.require_group()
        self._client = settings.consumer(committing_group)
        self._unsettled: dict[tuple[str | None, int | None], Unsettled] = {}
        """What the commit of each topic and partition says, as of `unconsumed`."""
        keep_after_fork(self)

    def close(self) -> None:
        self._client.close()

    def commit_past(self, topic: str, offsets: Offsets) -> KafkaError | None:
        ends = [TopicPartition(topic, number, each.stop) for number, each in offsets.items()]
        return commit_offsets(self._client, ends)

    def is_pending(self, message: Message) -> bool:
        """Whether the record is for our group, and no worker has committed it as settled."""
        if self._is_settled(message):
            return False
        return not is_for_another_group(dict(headers_of(message)).get(GROUP_HEADER), self._group)

    def sample(
        self, topic: str, offsets: Offsets, removed: Container[Place] = ()
    ) -> tuple[list[int], Offsets]:
        """The timestamps of the first pending records, and the offsets that were left unread.

        Only reading tells a record of ours from another group's, from an aborted one and from a
        transaction's marker. It stops early so that a long backlog is cheap to count.
        """
        timestamps, size, unread = [], 0, dict(offsets)
        settled = 0
        for place, message in self.read(topic, offsets):
            number, offset = place
            unread[number] = range(offset + 1, offsets[number].stop)
            if self._is_settled(message):
                settled += 1
                size += len(message)
            elif place not in removed and self.is_pending(message):
                timestamps.append(message.timestamp()[1])
                size += len(message)
            if len(timestamps) + settled >= _SAMPLE_RECORDS or size >= _SAMPLE_BYTES:
                return timestamps, unread
        return timestamps, {}

    def count_unsettled(self, topic: str, offsets: Offsets) -> int:
        """Without reading, so offsets that hold no record of ours may count too."""
        return sum(self._unsettled[topic, n].count_in(each) for n, each in offsets.items())

    def unconsumed(self, name: str) -> Offsets:
        """Empty if there is no such topic. It waits for a leader or a coordinator to be chosen."""
        give_up = time.monotonic() + self._settings.timeout
        while True:
            try:
                return self._read_offsets(name)
            except KafkaException as failure:
                is_temporary = failure.args[0].code() in NO_LEADER + NO_COORDINATOR
                if not is_temporary or time.monotonic() > give_up:
                    raise
            time.sleep(_RETRY_SECONDS)

    def _is_settled(self, message: Message) -> bool:
        return (message.offset() or 0) not in self._unsettled[message.topic(), message.partition()]

    def _read_offsets(self, name: str) -> Offsets:
        client, timeout = self._client, self._settings.timeout
        topic = client.list_topics(name, timeout).topics[name]
        if topic.error is not None:
            if topic.error.code() in MISSING_TOPIC:
                return {}
            raise KafkaException(topic.error)
        offsets = {}
        partitions = [TopicPartition(name, number) for number in topic.partitions]
        for commit in client.committed(partitions, timeout):
            low, high = client.get_watermark_offsets(
                TopicPartition(name, commit.partition), timeout
            )
            start = commit.offset if low <= commit.offset <= high else low
            offsets[commit.partition] = range(start, high)
            unsettled = decode(commit.offset, commit.metadata)
            is_current = unsettled.end <= high  # Otherwise the log was truncated or replaced.
            self._unsettled[name, commit.partition] = unsettled if is_current else Unsettled(0)
        return offsets

    def read(self, topic: str, offsets: Offsets) -> Iterator[tuple[Place, Message]]:
        client, timeout = self._client, self._settings.timeout
        ends = {number: each.stop for number, each in offsets.items() if each}
        client.assign([TopicPartition(topic, number, offsets[number].start) for number in ends])
        give_up = time.monotonic() + timeout
        while ends:
            if time.monotonic() > give_up:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "no records arrived"))
            for message in fetch(client, _FETCH_RECORDS, 0.1):
                error, number, offset = message.error(), message.partition(), message.offset()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if message.topic() != topic or number not in ends or offset is None:
                    continue
                if not error and offset < ends[number]:
                    yield (number, offset), message
                if error or offset + 1 >= ends[number]:
                    del ends[number]
                    client.pause([TopicPartition(topic, number)])
                give_up = time.monotonic() + timeout
