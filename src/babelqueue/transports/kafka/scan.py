"""Reads what a group has not consumed of a topic, without joining the group or committing."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from confluent_kafka import (
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Scan
from babelqueue.transports.base import BATCH_BYTES, Transport
from babelqueue.transports.kafka.clients import commit_offsets, fetch
from babelqueue.transports.kafka.errors import (
    MISSING_TOPIC,
    NO_LEADER,
    REBALANCING,
    explain,
    working_on,
)
from babelqueue.transports.kafka.projection import Record, delivery_of, headers_of
from babelqueue.transports.kafka.removals import Removals, removals_topic
from babelqueue.transports.kafka.settings import Settings, check_topic
from babelqueue.transports.kafka.topics import KEPT_FOR_EVER, create_topics
from babelqueue.transports.kafka.writer import Writer
from babelqueue.transports.messages import Delivery, Outgoing

_BATCH_MESSAGES = 1_000
_RETRY_SECONDS = 0.1

Offsets = dict[int, range]
"""By partition."""


class KafkaScan(Scan):
    """A receipt is the record's partition and offset."""

    def __init__(self, settings: Settings, topic: str, doing: str = "scan") -> None:
        self._settings = settings
        self._topic = check_topic(topic)
        self._removals_topic = removals_topic(topic)
        self._has_removals_topic = False
        self._writer = Writer(settings)
        self._client = settings.consumer(settings.require_group())
        try:
            with working_on(doing, topic):
                self._unread = self._unconsumed(topic)
            with working_on(doing, self._removals_topic):
                self._removals = self._read_removals()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[list[Delivery]]:
        batch, size = [], 0
        with working_on("scan", self._topic):
            for place, message in self._read(self._topic, self._unread):
                if self._removals.has(*place):
                    continue
                body = message.value() or b""
                delivery = delivery_of(body, message.key(), dict(headers_of(message)))
                size += len(body) + len(delivery.receipt) + len(delivery.key or b"")
                delivery.receipt = place
                batch.append(delivery)
                if len(batch) == _BATCH_MESSAGES or size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if not deliveries:
            return
        self._ensure_removals_topic()
        removals = Removals(self._topic_id, (delivery.receipt for delivery in deliveries))
        note = Record(self._removals_topic, removals.encode(), None, {})
        if errors := self._writer.write([note]):
            raise TransportError(explain("write to", note.topic, errors[0]))

    def forward(self, copies: Mapping[Delivery, Outgoing], transport: Transport) -> None:
        self._ensure_removals_topic()  # Or copies could go out whose removal cannot be noted.
        super().forward(copies, transport)

    def close(self) -> None:
        self._writer.close()
        self._client.close()

    def size(self) -> int:
        starts = {partition: offsets.start for partition, offsets in self._unread.items()}
        return max(sum(map(len, self._unread.values())) - self._removals.count_from(starts), 0)

    def skip_all(self) -> None:
        """Commit the group past every record of this pass."""
        ends = [TopicPartition(self._topic, n, each.stop) for n, each in self._unread.items()]
        error = commit_offsets(self._client, ends)
        if error and error.code() in REBALANCING:
            raise TransportError(
                f"could not purge the Kafka topic {self._topic!r} while the group "
                f"{self._settings.group_id!r} has workers; stop them first"
            )
        if error:
            raise TransportError(explain("purge", self._topic, error))

    @cached_property
    def _topic_id(self) -> str:
        with working_on("describe", self._topic):
            client = self._settings.client(AdminClient)
            answers = client.describe_topics(
                TopicCollection([self._topic]), request_timeout=self._settings.timeout
            )
            return str(answers[self._topic].result().topic_id)

    def _ensure_removals_topic(self) -> None:
        if not self._has_removals_topic:
            settings, name = self._settings, self._removals_topic
            errors = create_topics(settings, {name: KEPT_FOR_EVER}, settings.timeout, partitions=1)
            if errors:
                raise TransportError(explain("create", name, errors[name]))
            self._has_removals_topic = True

    def _read_removals(self) -> Removals:
        offsets = self._unconsumed(self._removals_topic)
        self._has_removals_topic = bool(offsets)
        if not offsets or not any(self._unread.values()):
            return Removals("")
        removals = Removals(self._topic_id)
        try:
            for _, message in self._read(self._removals_topic, offsets):
                removals.merge(message.value() or b"")
        except ValueError:
            raise TransportError(
                f"the Kafka topic {self._removals_topic!r} must list only what was removed from "
                f"{self._topic!r}, and has other records; give those another topic"
            ) from None
        return removals

    def _unconsumed(self, name: str) -> Offsets:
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

    def _read(self, topic: str, offsets: Offsets) -> Iterator[tuple[tuple[int, int], Message]]:
        client, timeout = self._client, self._settings.timeout
        ends = {number: each.stop for number, each in offsets.items() if each}
        client.assign([TopicPartition(topic, number, offsets[number].start) for number in ends])
        give_up = time.monotonic() + timeout
        while ends:
            if time.monotonic() > give_up:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "no records arrived"))
            for message in fetch(client, _BATCH_MESSAGES, 0.1):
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
