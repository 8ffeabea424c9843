"""A pass over what a group has not consumed of a topic, less what was removed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from babelqueue.core.batching import batches
from babelqueue.core.messages import Delivery, Outgoing
from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.kafka.errors import FORBIDDEN, REBALANCING, explain, working_on
from babelqueue.transports.kafka.reader import Reader
from babelqueue.transports.kafka.records import (
    GROUP_HEADER,
    Record,
    delivery_of,
    headers_of,
    marked_topic,
)
from babelqueue.transports.kafka.removed_offsets import RemovedOffsets, removals_topic
from babelqueue.transports.kafka.settings import Settings, check_topic
from babelqueue.transports.kafka.topics import KEPT_FOR_EVER, TopicPlan, create_topics
from babelqueue.transports.kafka.writer import Writer

_BATCH_MESSAGES = 1_000


class KafkaScan(Scan):
    """A receipt is the record's partition and offset, and its `GROUP_HEADER` if it has one."""

    def __init__(self, settings: Settings, topic: str, doing: str = "scan") -> None:
        self._settings = settings
        self._topic = check_topic(topic)
        self._removals_topic = removals_topic(topic)
        self._has_removals_topic = False
        self._writer = Writer(settings)
        self._reader = Reader(settings, settings.require_group())
        try:
            with working_on(doing, topic):
                self._unread = self._reader.unconsumed(topic)
            with working_on(doing, self._removals_topic):
                self._removals = self._read_removals()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[list[Delivery]]:
        return batches(self._deliveries(), _size, _BATCH_MESSAGES)

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if not deliveries:
            return
        self._ensure_removals_topic()
        removals = RemovedOffsets(self._topic_id, (delivery.receipt[0] for delivery in deliveries))
        removal = Record(self._removals_topic, removals.encode(), None, {})
        if errors := self._writer.write([removal]):
            raise TransportError(explain("write to", removal.topic, errors[0]))

    def remove_all(self, note: Callable[[list[Delivery]], object]) -> int:
        """Workers still get what `remove` takes, so this moves the group past the records."""
        self.skip_all()  # First, since it is refused while the group has workers.
        total = 0
        for batch in self:
            note(batch)
            total += len(batch)
        return total

    def forward(self, copies: Mapping[Delivery, Outgoing], transport: Destination) -> None:
        self._ensure_removals_topic()  # First, so that a failure to create it copies nothing.
        for delivery, copy in copies.items():
            mark = delivery.receipt[1]
            # Another topic may have other readers, so a copy that goes there is for them all.
            if mark and marked_topic(mark) == copy.queue:
                copy.headers = {**copy.headers, GROUP_HEADER: mark.decode(errors="surrogateescape")}
        super().forward(copies, transport)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

    def size(self) -> int:
        seen: list[int] = []
        unread = self._removals.trim(self._unread)
        try:
            seen, unread = self._reader.sample(self._topic, unread, self._removals)
        except KafkaException as failure:
            # A monitoring user may be allowed to describe the topic but not to read it.
            if failure.args[0].code() not in FORBIDDEN:
                raise TransportError(explain("count", self._topic, failure.args[0])) from None
        starts = {partition: offsets.start for partition, offsets in unread.items()}
        rest = self._reader.count_unsettled(self._topic, unread) - self._removals.count_from(starts)
        return len(seen) + max(rest, 0)

    def skip_all(self) -> None:
        """Commit the group past every record of this pass."""
        error = self._reader.commit_past(self._topic, self._unread)
        if error and error.code() in REBALANCING:
            raise TransportError(
                f"could not purge the Kafka topic {self._topic!r} while the group "
                f"{self._settings.group_id!r} has workers; stop them first"
            )
        if error:
            raise TransportError(explain("purge", self._topic, error))

    def _deliveries(self) -> Iterator[Delivery]:
        with working_on("scan", self._topic):
            for place, message in self._reader.read(self._topic, self._removals.trim(self._unread)):
                if place not in self._removals and self._reader.is_pending(message):
                    headers = dict(headers_of(message))
                    delivery = delivery_of(message.value() or b"", message.key(), headers)
                    delivery.receipt = place, headers.get(GROUP_HEADER)
                    yield delivery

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
            plans = {name: TopicPlan(self._topic, KEPT_FOR_EVER)}
            error = create_topics(settings, plans, settings.timeout, partitions=1).get(name)
            if error and error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise TransportError(explain("create", name, error))
            self._has_removals_topic = True

    def _read_removals(self) -> RemovedOffsets:
        offsets = self._reader.unconsumed(self._removals_topic)
        self._has_removals_topic = bool(offsets)
        if not offsets or not any(self._unread.values()):
            return RemovedOffsets("")
        removals = RemovedOffsets(self._topic_id)
        try:
            for _, message in self._reader.read(self._removals_topic, offsets):
                removals.merge(message.value() or b"")
        except ValueError:
            raise TransportError(
                f"the Kafka topic {self._removals_topic!r} must list only what was removed from "
                f"{self._topic!r}, and has other records; give those another topic"
            ) from None
        return removals


def _size(delivery: Delivery) -> int:
    return len(delivery.body) + len(delivery.key or b"") + sum(map(len, delivery.headers.values()))
