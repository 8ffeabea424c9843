"""Reads and writes the group's commits for the partitions that one member owns."""

import threading
import time
from collections.abc import Iterable

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from babelqueue.exceptions import ConsumerLostError
from babelqueue.transports.kafka.clients import (
    CHECK_COMMITS_EVERY,
    commit_offsets,
    read_commits,
    require_commits,
)
from babelqueue.transports.kafka.commit_metadata import MAX_METADATA
from babelqueue.transports.kafka.offset_tracker import OffsetTracker
from babelqueue.transports.kafka.topics import TopicIds

_CHECK_BUSY_EVERY = 0.1
"""How often a busy member checks that its commits still exist, as they go with their topic."""


class Committer:
    """For the member's thread. `lock` guards the trackers, and is not held during a request."""

    def __init__(
        self, client: Consumer, topic: str, ids: TopicIds, lock: threading.Condition
    ) -> None:
        self.owned: dict[int, OffsetTracker] = {}
        """By partition."""
        self.written_at = 0.0
        self._client = client
        self._topic = topic
        self._ids = ids
        self._lock = lock
        self._max_metadata = MAX_METADATA
        self._checked_at = self._identified_at = 0.0

    def named(self, numbers: Iterable[int]) -> list[TopicPartition]:
        return [TopicPartition(self._topic, number) for number in numbers]

    def adopt(self, numbers: Iterable[int]) -> None:
        """Carry on where each partition's last owner stopped."""
        if not self.owned:
            self._ids.remember([self._topic])
        for commit in read_commits(self._client, self.named(numbers)):
            self.owned[commit.partition] = OffsetTracker(commit.offset, commit.metadata)

    def write(self, numbers: Iterable[int], *, is_last: bool) -> KafkaError | None:
        offsets = self._changes(numbers, is_last)
        self.written_at = time.monotonic()
        if not offsets and self.written_at - self._checked_at < CHECK_COMMITS_EVERY:
            return None
        error = self._check_commits_exist() or commit_offsets(self._client, offsets)
        for each in offsets:
            if error is None:
                self.owned[each.partition].has_commit = True
            else:
                self.owned[each.partition].needs_commit = True
        if error is not None:
            if error.code() == KafkaError.OFFSET_METADATA_TOO_LARGE and self._max_metadata:
                self._max_metadata //= 2  # Kafka has no way to ask for the broker's limit.
                return self.write([each.partition for each in offsets], is_last=is_last)
            return error
        self._checked_at = self.written_at
        is_due = is_last or self.written_at - self._identified_at >= CHECK_COMMITS_EVERY
        if is_due and self.owned:
            return self._check_topic_id()
        return None

    def _check_topic_id(self) -> KafkaError | None:
        """If the topic was created again, undo our commits, which would skip its first records."""
        if not self._ids.replaced([self._topic]):
            self._identified_at = time.monotonic()
            return None
        starts = [TopicPartition(self._topic, number, 0) for number in self.owned]
        if (error := commit_offsets(self._client, starts)) is not None:
            return error
        raise ConsumerLostError("the topic was deleted and created again")

    def _changes(self, numbers: Iterable[int], is_last: bool) -> list[TopicPartition]:
        offsets, room = [], self._max_metadata
        with self._lock:
            for number in numbers:
                tracker = self.owned[number]
                is_needed = tracker.needs_commit or (is_last and tracker.pending)
                if is_needed and (commit := tracker.commit(is_last=is_last, room=room)):
                    offsets.append(TopicPartition(self._topic, number, *commit))
                tracker.needs_commit = False
        return offsets

    def _check_commits_exist(self) -> KafkaError | None:
        if time.monotonic() - self._checked_at < _CHECK_BUSY_EVERY:
            return None
        numbers = [number for number, each in self.owned.items() if each.has_commit]
        try:
            require_commits(self._client, self.named(numbers))
        except KafkaException as failure:
            error: KafkaError = failure.args[0]
            return error
        return None
