"""The Kafka transport: what it can carry, and publishing."""

from collections.abc import Iterable, Sequence
from typing import Any

from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import Outgoing
from babelqueue.exceptions import (
    ConfigurationError,
    MessageTooLargeError,
    PublishError,
    seconds,
)
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.kafka.admin import KafkaAdmin
from babelqueue.transports.kafka.consumer import KafkaConsumer
from babelqueue.transports.kafka.errors import explain
from babelqueue.transports.kafka.record_buffer import MemoryBudget
from babelqueue.transports.kafka.records import OWN_HEADERS, Record, parked, record_of
from babelqueue.transports.kafka.settings import Settings, check_topic
from babelqueue.transports.kafka.topics import TopicPlan, tier_plans
from babelqueue.transports.kafka.writer import Writer

_OVERHEAD_BYTES = 9_000
"""Room for the projected headers and the record's framing."""
_HEADER_FRAMING_BYTES = 10


class KafkaTransport(Transport):
    """Queues as Kafka topics. Options in the URL win over arguments.

    Everything that reads a topic needs `group_id`; publishing does not.
    `client_config` holds librdkafka's own settings, such as `**{"ssl.ca.location": path}`.
    """

    def __init__(
        self,
        url: str,
        *,
        group_id: str | None = None,
        delivery_timeout: float = 30.0,
        retry_tiers_ms: Iterable[int] | None = None,
        **client_config: Any,
    ) -> None:
        super().__init__()
        settings = Settings(url, group_id, delivery_timeout, retry_tiers_ms, client_config)
        self._settings = settings
        self._writer = Writer(settings)
        self._budget = MemoryBudget(settings.max_buffer_mb * 2**20)
        self._last_checked_topic = "any-legal-name"
        self.admin = KafkaAdmin(settings)
        room = settings.max_record_bytes
        self.traits = Traits(
            name="Kafka",
            group=settings.group_id,
            system="kafka",
            # The group keeps the leases. A renewal only asks which were lost, which is free.
            renew_every=0.25,
            max_message_bytes=max(room - _OVERHEAD_BYTES, room // 2),
            max_delay=max(settings.tiers.delays_ms, default=0) / 1000,
            retry_delays=tuple(ms / 1000 for ms in settings.tiers.delays_ms),
            features=frozenset({Feature.ORDERED_KEYS}),
        )

    def check(self, message: Outgoing) -> None:
        if message.queue != self._last_checked_topic:
            self._last_checked_topic = check_topic(message.queue)
        if message.delay:
            self._settings.tiers.for_delay(message.queue, message.delay)
        super().check(message)
        if message.headers or message.key:
            self._check_key_and_headers(message)

    def send(self, messages: Sequence[Outgoing]) -> None:
        tiers: dict[str, TopicPlan] = {}
        records = [self._park(m, tiers) if m.delay else record_of(m) for m in messages]
        if errors := self._writer.write(records, tiers):
            first = min(errors)
            why = explain("publish to", records[first].topic, errors[first])
            raise PublishError(why, sorted(errors))

    def publish_delayed(self, queue: str, body: str | bytes, delay_ms: float) -> None:
        """Park a finished body in the smallest tier that covers `delay_ms` milliseconds."""
        delay = seconds("the delay", delay_ms) / 1000
        self._settings.tiers.for_delay(queue, delay)
        super().publish_delayed(queue, body, delay)

    def open(self, queue: str) -> Consumer:
        return KafkaConsumer(self._settings, check_topic(queue), self._writer, self._budget)

    def disconnect(self) -> None:
        self._writer.close()

    def _park(self, message: Outgoing, tiers: dict[str, TopicPlan]) -> Record:
        """The record for the tier that covers its delay. That tier is added to `tiers`."""
        tier, delay_ms = self._settings.tiers.for_delay(message.queue, message.delay)
        if tier not in tiers:
            tiers[tier] = tier_plans(self._settings, message.queue)[tier]
        return parked(record_of(message), tier, delay_ms)

    def _check_key_and_headers(self, message: Outgoing) -> None:
        size = len(message.body) + len(message.key or b"")
        for name, value in message.headers.items():
            if name in OWN_HEADERS or "\0" in name:
                raise ConfigurationError(f"on Kafka no header may be called {name!r}; rename it")
            size += (
                len(name.encode())
                + len(value.encode(errors="surrogateescape"))
                + _HEADER_FRAMING_BYTES
            )
        if size > self.traits.max_message_bytes:
            raise MessageTooLargeError(
                f"the message is {size:,} bytes with its key and headers, and the limit on Kafka "
                f"is {self.traits.max_message_bytes:,}; make them smaller"
            )
