"""Reads what a group has not consumed of a topic, without joining the group."""

import time
from collections.abc import Container, Iterator
from typing import Self

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from babelqueue.core.forks import keep_after_fork
from babelqueue.transports.kafka.clients import commit_offsets, fetch
from babelqueue.transports.kafka.errors import MISSING_TOPIC, NO_LEADER
from babelqueue.transports.kafka.projection import GROUP_HEADER, headers_of, is_for_another_group
from babelqueue.transports.kafka.settings import Settings

_FETCH_RECORDS = 1_000
_RETRY_SECONDS = 0.1
_SAMPLE_RECORDS = 20_000
_SAMPLE_BYTES = 16 * 2**20

Offsets = dict[int, range]
"""By partition."""
Place = tuple[int, int]
"""A partition and an offset."""


class Reader:
    """It starts from the commits of `committing_group`. Its errors are the client's."""

    def __init__(self, settings: Settings, committing_group: str) -> None:
        self._settings = settings
        self._group = settings.require_group()
        self._client = settings.consumer(committing_group)
        keep_after_fork(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def commit_past(self, topic: str, offsets: Offsets) -> KafkaError | None:
        ends = [TopicPartition(topic, number, each.stop) for number, each in offsets.items()]
        return commit_offsets(self._client, ends)

    def is_ours(self, message: Message) -> bool:
        return not is_for_another_group(dict(headers_of(message)).get(GROUP_HEADER), self._group)

    def sample(
        self, topic: str, offsets: Offsets, removed: Container[Place] = ()
    ) -> tuple[list[int], Offsets]:
        """The timestamps of our first records, and the offsets that were left unread.

        Only reading tells a record of ours from another group's, from an aborted one and from a
        transaction's marker. It stops early so that a long backlog is cheap to count.
        """
        timestamps, size, unread = [], 0, dict(offsets)
        for place, message in self.read(topic, offsets):
            number, offset = place
            unread[number] = range(offset + 1, offsets[number].stop)
            if place not in removed and self.is_ours(message):
                timestamps.append(message.timestamp()[1])
                size += len(message)
                if len(timestamps) >= _SAMPLE_RECORDS or size >= _SAMPLE_BYTES:
                    return timestamps, unread
        return timestamps, {}

    def unconsumed(self, name: str) -> Offsets:
        """Empty if there is no such topic. A new partition gets time to find its leader."""
        give_up = time.monotonic() + self._settings.timeout
        while True:
            try:
                return self._read_offsets(name)
            except KafkaException as failure:
                if failure.args[0].code() not in NO_LEADER or time.monotonic() > give_up:
                    raise
            time.sleep(_RETRY_SECONDS)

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
