"""`memory://`, with a record of what the worker asked of it."""

from collections.abc import Sequence

from msgspec.structs import replace

from babelqueue import InMemoryTransport
from babelqueue.core.messages import Delivery, Duplicates, Failure, Outgoing, Settlement
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer


class Watched(InMemoryTransport):
    def __init__(self) -> None:
        super().__init__()
        self.sent: list[Outgoing] = []
        self.settlements: list[Settlement] = []
        self.stand_in: Delivery | None = None

    def imitate(self, broker: Transport, delivery: Delivery) -> None:
        """Have that broker's traits, and deliver what its projection made of a message."""
        self.traits, self.stand_in = broker.traits, delivery

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        self.sent += messages
        return super().send(messages)

    def open(self, queue: str) -> Consumer:
        return _WatchedConsumer(super().open(queue), self)


class _WatchedConsumer(Consumer):
    def __init__(self, consumer: Consumer, transport: Watched) -> None:
        self._consumer = consumer
        self._transport = transport

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        deliveries = self._consumer.reserve(limit, wait)
        stand_in, self._transport.stand_in = self._transport.stand_in, None
        if stand_in:
            return [replace(stand_in, receipt=delivery.receipt) for delivery in deliveries]
        return deliveries

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        return self._consumer.renew(held)

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        self._transport.settlements += batch
        return self._consumer.settle(batch)

    def close(self) -> None:
        self._consumer.close()
