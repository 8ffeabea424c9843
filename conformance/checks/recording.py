"""A `memory://` transport that records what is sent to it and settled on it."""

from collections.abc import Sequence

from msgspec.structs import replace

from babelqueue import InMemoryTransport
from babelqueue.core.messages import Delivery, Duplicates, Failure, Outgoing, Settlement
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer


class RecordingTransport(InMemoryTransport):
    def __init__(self) -> None:
        super().__init__()
        self.sent: list[Outgoing] = []
        self.settlements: list[Settlement] = []
        self.substitute: Delivery | None = None

    def imitate(self, broker: Transport, delivery: Delivery) -> None:
        """Take that broker's traits, and hand out `delivery` in place of the next message."""
        self.traits, self.substitute = broker.traits, delivery

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        self.sent += messages
        return super().send(messages)

    def open(self, queue: str) -> Consumer:
        return _RecordingConsumer(super().open(queue), self)


class _RecordingConsumer(Consumer):
    def __init__(self, consumer: Consumer, transport: RecordingTransport) -> None:
        self._consumer = consumer
        self._transport = transport

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        deliveries = self._consumer.reserve(limit, wait)
        substitute, self._transport.substitute = self._transport.substitute, None
        if substitute:
            return [replace(substitute, receipt=delivery.receipt) for delivery in deliveries]
        return deliveries

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        return self._consumer.renew(held)

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        self._transport.settlements += batch
        return self._consumer.settle(batch)

    def close(self) -> None:
        self._consumer.close()
