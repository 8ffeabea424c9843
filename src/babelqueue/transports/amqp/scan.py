"""RabbitMQ cannot be read without taking, so a scan has to put back what it keeps.

A classic queue's messages are held until the scan's connection ends, however it ends, and so go
back to their old places. A quorum queue drops a message that comes back too often, and a policy
can set that limit as low as it likes. So there each message is replaced by a copy at the back.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery, Outgoing
from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.amqp import mapping
from babelqueue.transports.amqp.connections import Channel, Connection, Reply
from babelqueue.transports.amqp.errors import BrokerError, working_on
from babelqueue.transports.amqp.hosts import Hosts
from babelqueue.transports.amqp.peeks import MAX_PEEKED, Peeks, digest_of
from babelqueue.transports.amqp.publisher import Publisher
from babelqueue.transports.amqp.topology import is_quorum

_BATCH_MESSAGES = 500
_QUORUM_BATCH_MESSAGES = 30
"""RabbitMQ holds back a channel's acks to a quorum queue once 32 are under way, and drops those if
the channel closes."""
_GETS_AHEAD = 32
"""The most gets that await an answer, and so by how many messages a batch can exceed its bytes."""
_BATCH_SECONDS = 0.5
"""A quorum queue writes each get to disk, and a whole batch must arrive within the timeout."""
_HELD_BY_A_CHANNEL = 2_500
"""For each ack, the broker walks past all that the channel held before it."""
_MOVED_FOR_ORDER = 1_000
"""A scan that ends early copies up to this many unread messages too, to keep the queue's order."""


class _Reader(Channel):
    """Pipelines its gets. A subscription would stall once it held its prefetch count."""

    _reply: Reply

    def __init__(self, connection: Connection, queue: str) -> None:
        super().__init__(connection)
        self.held = 0
        self.left = 0
        """How many were ready behind the last message that it got."""
        self._queue = queue
        self._batch: list[Delivery] = []
        self._to_get = self._unanswered = self._bytes = 0
        self._deadline = 0.0
        self._on_empty = lambda _: self._on_answer(is_last=True)

    def take(self, count: int) -> list[Delivery]:
        def start(reply: Reply) -> None:
            self._reply, self._to_get, self._batch, self._bytes = reply, count, [], 0
            self._deadline = time.monotonic() + _BATCH_SECONDS
            self._get(1)

        batch: list[Delivery] = self.ask(start)
        self.held += len(batch)
        return batch

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        tags = {delivery.receipt.tag for delivery in deliveries}

        def write() -> None:
            if len(tags) == self.held:
                self.raw.basic_ack(max(tags), multiple=True)
            else:
                for tag in sorted(tags):
                    self.raw.basic_ack(tag)

        self.tell(write)
        self._round_trip()
        self.held -= len(deliveries)

    def give_back(self) -> None:
        self.tell(lambda: self.raw.basic_nack(0, multiple=True))
        self._round_trip()

    def _round_trip(self) -> None:
        self.call("queue_declare", self._queue, passive=True)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        tag, is_marked = method.delivery_tag, method.redelivered
        self._batch.append(mapping.delivery_of(tag, is_marked, properties, body))
        self._bytes += len(body)
        self.left = method.message_count
        self._on_answer(self._bytes >= BATCH_BYTES or time.monotonic() >= self._deadline)

    def _on_answer(self, is_last: bool) -> None:
        self._unanswered -= 1
        if is_last:
            self._to_get = 0
        if self._to_get and self._unanswered <= _GETS_AHEAD // 2:
            fitting = (BATCH_BYTES - self._bytes) * len(self._batch) // (self._bytes or 1) + 1
            self._get(min(self._to_get, min(fitting, _GETS_AHEAD) - self._unanswered))
        # pika forgets this after each answer, since it expects only one get at a time.
        self.raw._on_getok_callback = self._on_message
        if not self._unanswered:
            self._reply(self._batch)

    def _get(self, count: int) -> None:
        for _ in range(count):
            self.raw._on_getok_callback = None
            self.raw.basic_get(self._queue, self._on_message)
            self._to_get -= 1
            self._unanswered += 1


class AmqpScan(Scan):
    def __init__(self, hosts: Hosts, publisher: Publisher, queue: str) -> None:
        self._publisher = publisher
        self._queue = queue
        topology = publisher.topology()
        self._exists = topology.ready_count(queue) is not None
        self._is_quorum = self._exists and is_quorum(topology.arguments_of(queue))
        self._readers: list[_Reader] = []
        self._unread = 0
        self._has_copied = False
        self._kept: dict[Delivery, None] = {}
        """What has not been removed from the latest batch, in order."""
        self._peeked: list[bytes] = []
        self._connection = hosts.connect()

    def __iter__(self) -> Iterator[list[Delivery]]:
        # Counted by the first get. A plain count overtakes messages that are being given back.
        batch = self._take(1) if self._exists else []
        self._unread = self._readers[-1].left if batch else 0
        while batch:
            yield batch
            batch = self._next_batch()

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            with working_on("remove messages from", self._queue):
                self._readers[-1].ack(deliveries)
            for delivery in deliveries:
                self._kept.pop(delivery, None)

    def forward(self, copies: Mapping[Delivery, Outgoing], transport: Destination) -> None:
        """With the properties, and the headers that are not text."""
        messages = [mapping.updated_copy(*pair) for pair in copies.items()]
        for (delivery, copy), message in zip(copies.items(), messages, strict=True):
            for name in delivery.headers.keys() - copy.headers.keys():
                (message.properties.headers or {}).pop(name, None)
        self._check_still_held()
        self._publisher.send(messages)

    def purge(self) -> int:
        if not self._exists:
            return 0
        with working_on("purge", self._queue):
            return int(Channel(self._connection).call("queue_purge", self._queue).message_count)

    def close(self) -> None:
        with suppress(TransportError):
            self._put_back()
            while self._has_copied and 0 < self._unread <= _MOVED_FOR_ORDER:
                self._next_batch()
                self._put_back()
        if self._peeked:
            Peeks(self._connection, self._publisher, self._queue).add(self._peeked)
        with suppress(BrokerError):
            # Newest first, so that the broker finds each one's place at the head.
            while self._readers:
                self._readers.pop().give_back()
        self._connection.close()

    def _next_batch(self) -> list[Delivery]:
        self._put_back()
        most = _QUORUM_BATCH_MESSAGES if self._is_quorum else _BATCH_MESSAGES
        batch = self._take(min(self._unread, most)) if self._unread else []
        self._unread = self._unread - len(batch) if batch else 0
        return batch

    def _put_back(self) -> None:
        kept, self._kept = list(self._kept), {}
        # For a queue whose type the broker would not tell: only a quorum queue counts returns.
        self._is_quorum = self._is_quorum or any(map(_was_returned, kept))
        if not self._is_quorum:
            if len(self._peeked) < MAX_PEEKED:
                self._peeked += [
                    digest_of(each) for each in kept if not each.receipt.is_redelivered
                ]
        elif kept:
            self._check_still_held()
            problems = self._publisher.publish(
                [mapping.copy_with_death_record(delivery, self._queue) for delivery in kept]
            )
            # What has no copy, as in a full queue, is held until the end and given back.
            self.remove([delivery for at, delivery in enumerate(kept) if at not in problems])
            self._has_copied = True

    def _check_still_held(self) -> None:
        """A lost channel's messages are requeued, so copies of them would be duplicates."""
        with working_on("scan", self._queue):
            self._readers[-1].round_trip()

    def _take(self, count: int) -> list[Delivery]:
        with working_on("scan", self._queue):
            if not self._readers or self._readers[-1].held >= _HELD_BY_A_CHANNEL:
                self._readers.append(_Reader(self._connection, self._queue))
            batch = self._readers[-1].take(count)
        self._kept = dict.fromkeys(batch)
        return batch


def _was_returned(delivery: Delivery) -> bool:
    return mapping.RETURNS_HEADER in (delivery.receipt.properties.headers or {})
