"""Moving due messages to their queues, where RabbitMQ would be late or would never do it."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pika import BasicProperties

from babelqueue.core.messages import Delivery
from babelqueue.transports.amqp.connections import Channel, Connection
from babelqueue.transports.amqp.delays import STEP_MS, due_queue_of
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.mapping import AmqpMessage, copy_of, delivery_of
from babelqueue.transports.amqp.prefetch import PREFETCH_BYTES
from babelqueue.transports.amqp.publisher import Publisher
from babelqueue.transports.amqp.topology import Topology

log = logging.getLogger("babelqueue.rabbitmq")

_STALL_SECONDS = 240.0
"""A due queue that could not reach its queue moves nothing until it retries, after 180 s."""
_DUE_PREFETCH = 2_000
_STRANDED_PREFETCH = 10
_COPIED_AT_ONCE = 100
"""A fault between writing copies and acknowledging their originals doubles this many."""
_V1_DUE_EXCHANGE = "babelqueue.delay.due"
_STRANDED = "babelqueue.delay.stranded"
_PROBE = "babelqueue.delay.probe"


class _Source(Channel):
    """Beyond `max_bytes` of waiting messages, it leaves the rest to the queue's dead-lettering."""

    def __init__(self, connection: Connection, changed: threading.Event, max_bytes: float) -> None:
        self._changed = changed
        self._max_bytes = max_bytes
        self._arrivals: deque[tuple[str, Delivery]] = deque()
        self._received_bytes = self._taken_bytes = 0
        super().__init__(connection)

    def start(self, queue: str, prefetch: int) -> None:
        self.call("basic_qos", prefetch_count=prefetch)
        self.call("basic_consume", queue, self._on_message)

    def take(self) -> list[tuple[str, Delivery]]:
        """Messages that have arrived, each with its routing key."""
        self.check()
        count = min(len(self._arrivals), _COPIED_AT_ONCE)
        batch = [self._arrivals.popleft() for _ in range(count)]
        self._taken_bytes += sum(len(delivery.body) for _, delivery in batch)
        return batch

    def finish(self, copied: list[Delivery], refused: list[Delivery]) -> None:
        def write() -> None:
            for delivery in copied:
                self.raw.basic_ack(delivery.receipt.tag)
            for delivery in refused:
                self.raw.basic_nack(delivery.receipt.tag, requeue=False)

        self.tell(write)
        self.round_trip()

    def fail(self, error: BrokerError) -> None:
        super().fail(error)
        self._changed.set()

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        if self._received_bytes - self._taken_bytes > self._max_bytes:
            self.raw.basic_nack(method.delivery_tag, requeue=False)
            return
        self._received_bytes += len(body)
        delivery = delivery_of(method.delivery_tag, False, properties, body)
        self._arrivals.append((method.routing_key, delivery))
        self._changed.set()


class Forwarder:
    """Works beside one consumer, on that consumer's connection."""

    def __init__(self, connection: Connection, publisher: Publisher, queue: str) -> None:
        self._connection = connection
        self._publisher = publisher
        self._queue = queue
        self._topology = Topology(connection)
        self._is_stopping = False
        self._threads: dict[threading.Thread, threading.Event] = {}
        if self._topology.ready_count(due_queue_of(queue)) is not None:
            self._start(self._bypass_due_queue)
        if self._topology.has_exchange(_V1_DUE_EXCHANGE):
            self._start(self._rescue_stranded)

    def stop(self) -> None:
        """Returns once no message is both copied and unacknowledged."""
        self._is_stopping = True
        for thread, changed in self._threads.items():
            changed.set()
            thread.join()

    def _start(self, job: Callable[[threading.Event], None]) -> None:
        def run() -> None:
            try:
                job(changed)
            except BrokerError as error:
                if not self._connection.error:  # The consumer reports a lost connection.
                    log.warning("stopped forwarding due messages for %r: %s", self._queue, error)

        changed = threading.Event()
        thread = threading.Thread(target=run, name="babelqueue-amqp-forwarder", daemon=True)
        self._threads[thread] = changed
        thread.start()

    def _next_batch(
        self, source: _Source, changed: threading.Event, until: float | None = None
    ) -> list[tuple[str, Delivery]]:
        """Wait for messages. Returns none once it is stopping, or `until` has passed."""
        while True:
            changed.clear()
            left = None if until is None else until - time.monotonic()
            if self._is_stopping or (left is not None and left <= 0):
                return []
            if batch := source.take():
                return batch
            changed.wait(left)

    def _bypass_due_queue(self, changed: threading.Event) -> None:
        """After an outage the due queue stalls for a while, so a new consumer does its work."""
        until = time.monotonic() + _STALL_SECONDS
        with _Source(self._connection, changed, PREFETCH_BYTES) as source:
            source.start(due_queue_of(self._queue), _DUE_PREFETCH)
            while batch := self._next_batch(source, changed, until):
                due = [delivery for _, delivery in batch]
                copies = [copy_of(delivery, self._queue) for delivery in due]
                problems = self._publisher.publish(copies, before_each_attempt=source.round_trip)
                copied = [delivery for at, delivery in enumerate(due) if at not in problems]
                source.finish(copied, [due[at] for at in problems])

    def _rescue_stranded(self, changed: threading.Event) -> None:
        """The first version's delay queues find a message's queue by its routing key.

        A policy's `dead-letter-routing-key` replaces that. A probe shows what with, and a binding
        for that key collects the messages.
        """
        self._declare_probe()
        with _Source(self._connection, changed, math.inf) as source:
            source.start(_STRANDED, _STRANDED_PREFETCH)
            self._publisher.publish([AmqpMessage(_PROBE, b"", BasicProperties())])
            while batch := self._next_batch(source, changed):
                for key, delivery in batch:
                    queue = _first_routing_key(delivery)
                    if queue == _PROBE:
                        self._topology.call("queue_bind", _STRANDED, _V1_DUE_EXCHANGE, key)
                    elif queue:
                        # With a delay, so that a full queue holds up no other.
                        copy = copy_of(delivery, queue, STEP_MS / 1000)
                        for problem in self._publisher.publish([copy], source.round_trip).values():
                            raise problem
                    if queue:
                        source.finish([delivery], [])

    def _declare_probe(self) -> None:
        call, quorum = self._topology.call, {"x-queue-type": "quorum"}
        call("exchange_declare", _STRANDED, "fanout", durable=True)
        call("queue_declare", _STRANDED, durable=True, arguments=quorum)
        call("queue_bind", _STRANDED, _STRANDED)
        expiring = {"x-message-ttl": 1, "x-dead-letter-exchange": _STRANDED}
        call("queue_declare", _PROBE, durable=True, arguments=quorum | expiring)


def _first_routing_key(delivery: Delivery) -> str | None:
    """What it was published with, from RabbitMQ's record of the queues in which it expired."""
    headers = delivery.receipt.properties.headers or {}
    with suppress(LookupError, TypeError):
        for death in headers["x-death"]:
            if death["queue"] == headers["x-first-death-queue"]:
                return str(death["routing-keys"][0])
    return None
