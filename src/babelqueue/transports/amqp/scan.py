"""RabbitMQ cannot be read without taking, so a scan holds what it keeps until it ends.

It has a connection of its own. However that ends, what it holds goes back to its old place.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pika
from pika.spec import Basic

from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Scan
from babelqueue.transports.amqp import projection
from babelqueue.transports.amqp.errors import BrokerError, working_on
from babelqueue.transports.amqp.links import Channel, Link, Reply
from babelqueue.transports.base import BATCH_BYTES, Transport
from babelqueue.transports.messages import Delivery, Outgoing

_BATCH_MESSAGES = 250
_HELD_BY_A_CHANNEL = 2_500
"""For each ack, the broker walks past all that the channel held before it."""
_WORN_AFTER = 5
"""Returns to a quorum queue, whose limit is 20 unless a policy says otherwise."""


def _is_worn(delivery: Delivery) -> bool:
    returns = (delivery.receipt.properties.headers or {}).get(projection.RETURNS_HEADER)
    return isinstance(returns, int) and returns >= _WORN_AFTER


class _Holder(Channel):
    """Gets messages one by one. A subscription would stall once it held its prefetch count."""

    _reply: Reply

    def __init__(self, link: Link, queue: str) -> None:
        super().__init__(link)
        self.held = 0
        self.left = 0
        """How many were ready behind the last message that it got."""
        self._queue = queue
        self._batch: list[Delivery] = []
        self._wanted = self._bytes = 0
        self.tell(lambda: self.raw.add_callback(self._on_empty, [Basic.GetEmpty], one_shot=False))

    def take(self, count: int) -> list[Delivery]:
        def start(reply: Reply) -> None:
            self._reply, self._wanted, self._batch, self._bytes = reply, count, [], 0
            self.raw.basic_get(self._queue, self._on_message)

        batch: list[Delivery] = self.ask(start)
        self.held += len(batch)
        return batch

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        def write() -> None:
            for delivery in deliveries:
                self.raw.basic_ack(delivery.receipt.tag)

        self.tell(write)
        self._round_trip()
        self.held -= len(deliveries)

    def give_back(self) -> None:
        self.tell(lambda: self.raw.basic_nack(0, multiple=True))
        self._round_trip()

    def _round_trip(self) -> None:
        self.call("queue_declare", self._queue, passive=True)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        self._batch.append(projection.delivery_of(method.delivery_tag, False, properties, body))
        self._bytes += len(body)
        self.left = method.message_count
        if len(self._batch) < self._wanted and self._bytes < BATCH_BYTES:
            self.raw.basic_get(self._queue, self._on_message)
        else:
            self._reply(self._batch)

    def _on_empty(self, _frame: object) -> None:
        self._reply(self._batch)


class AmqpScan(Scan):
    def __init__(
        self,
        parameters: pika.URLParameters,
        queue: str,
        exists: bool,
        send: Callable[[Sequence[projection.Parcel]], None],
    ) -> None:
        self._queue = queue
        self._exists = exists
        self._send = send
        self._holders: list[_Holder] = []
        self._worn: set[Delivery] = set()
        with working_on("scan", queue):
            self._link = Link(parameters)

    def __iter__(self) -> Iterator[list[Delivery]]:
        # Counted by the first get. A plain count overtakes messages that are being given back.
        batch = self._take(1) if self._exists else []
        unread = self._holders[-1].left if batch else 0
        while batch:
            self._worn = set(filter(_is_worn, batch))
            yield batch
            self._replace_worn()
            batch = self._take(min(unread, _BATCH_MESSAGES)) if unread else []
            unread -= len(batch)

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            with working_on("remove messages from", self._queue):
                self._holders[-1].ack(deliveries)
            self._worn.difference_update(deliveries)

    def forward(self, copies: Mapping[Delivery, Outgoing], transport: Transport) -> None:
        """With the properties, and the headers that are not text."""
        for delivery in copies:
            headers = delivery.receipt.properties.headers or {}
            for name in delivery.headers:
                headers.pop(name, None)  # The copy has those of them that are to stay.
        self._send([projection.successor(*pair) for pair in copies.items()])

    def purge(self) -> int:
        if not self._exists:
            return 0
        with working_on("purge", self._queue):
            return int(Channel(self._link).call("queue_purge", self._queue).message_count)

    def close(self) -> None:
        with suppress(TransportError):
            self._replace_worn()
        with suppress(BrokerError):
            # Newest first, so that the broker finds each one's place at the head.
            while self._holders:
                self._holders.pop().give_back()
        self._link.close()

    def _replace_worn(self) -> None:
        """A quorum queue drops what is given back too often. A copy starts that count again."""
        if worn := list(self._worn):
            self._send([projection.replica(delivery, self._queue) for delivery in worn])
            self.remove(worn)

    def _take(self, count: int) -> list[Delivery]:
        with working_on("scan", self._queue):
            if not self._holders or self._holders[-1].held >= _HELD_BY_A_CHANNEL:
                self._holders.append(_Holder(self._link, self._queue))
            return self._holders[-1].take(count)
