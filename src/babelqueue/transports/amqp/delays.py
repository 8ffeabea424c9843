"""Routes a delayed message through the delay queues.

RabbitMQ expires messages only at the head of a queue, so each delay queue has one fixed wait:
0.1 s, 0.2 s, 0.4 s and so on. A delay is a binary number of steps. Each level's exchange puts a
message in its queue if that bit's header is 1, and passes it down if it is 0. At the bottom it
enters its own queue's due queue, so that a full or missing queue holds up no other's delays.

Only headers steer a message, because a policy can replace its routing key at every level.
"""

import hashlib
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from babelqueue.transports.amqp.connections import Channel, Connection
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.mapping import DELAY_HEADER, SHORT_STRING_BYTES, AmqpMessage
from babelqueue.transports.amqp.topology import Topology

STEP_MS = 100
LEVELS = 26
"""One more would pass the longest expiry that RabbitMQ 3 accepts."""
MAX_DELAY = (2**LEVELS - 1) * STEP_MS // 1000
_RETRY_LEVELS = range(12)
"""Enough for 409 s, and so for every default retry. They are made together, for one wait."""
_PREFIX = "babelqueue.delay.v2."
_DUE_EXCHANGE = f"{_PREFIX}due"
_DESTINATION_HEADER = f"{DELAY_HEADER}queue"
_NOT_FOUND = 404
_SAVING_SECONDS = 1.0
"""A broker that is killed this soon after it made a quorum queue can forget what that confirmed."""
_RENEWED = f"{_PREFIX}renewed"
"""An unused exchange, whose argument says when any process last renewed the delay queues.

Every node knows an exchange. A queue can stop answering when a node is killed, and stop all delays.
"""
_RENEWED_AT = re.compile(rf"{re.escape(_RENEWED)}\.(\d+)")
_RENEWAL_MS = 300_000
"""Longer than the wait of any renewed level, so that no message is requeued by two renewals."""
_CHECK_SECONDS = 60.0


def levels_of(delay: float) -> list[int]:
    """The levels whose waits add up to `delay`, rounded up to a step."""
    steps = math.ceil(min(delay, MAX_DELAY) * 1000 / STEP_MS)
    return [level for level in range(LEVELS) if steps >> level & 1]


def due_queue_of(queue: str) -> str:
    name = f"{_DUE_EXCHANGE}.{queue}"
    fits = len(name.encode()) <= SHORT_STRING_BYTES
    return name if fits else f"{_DUE_EXCHANGE}.{_digest(queue)}"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _name(level: int) -> str:
    return f"{_PREFIX}{STEP_MS << level}ms" if level >= 0 else _DUE_EXCHANGE


def _bit(level: int, is_set: bool) -> dict[Any, str]:
    return {f"{DELAY_HEADER}{level}": "1" if is_set else "0"}


class Router(Topology):
    """Declares what a message will pass on the way to its queue."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._unsaved: dict[str, float] = {}
        """The marker exchanges that are still to be declared, and when."""
        self._check_at: dict[str, float] = {}
        """For each queue, when to next check the delay queues that lead to it."""

    def route(self, message: AmqpMessage) -> str:
        """Declare the queues on its way, add the headers that steer it, and name its exchange."""
        queue = message.queue
        if message.needs_quorum:
            self._once(self.declare_quorum_queue, queue)
        if not message.delay:
            self.ensure_queue(queue)
            return ""
        self._once(self._declare_destination, queue)
        if time.monotonic() >= self._check_at.get(queue, 0):
            self._renew(queue)
            self._check_at[queue] = time.monotonic() + _CHECK_SECONDS
        levels = levels_of(message.delay)
        self._once(self._declare_due_queue, queue)
        for level in levels:
            self._once(self._declare_level, level)
        headers = message.properties.headers = dict(message.properties.headers or {})
        for level in range(levels[-1] + 1):
            headers.update(_bit(level, level in levels))
        headers[_DESTINATION_HEADER] = queue
        message.properties.expiration = None  # Its own expiry could end the delay early.
        return _name(levels[-1])

    def declare_quorum_queue(self, name: str) -> None:
        """A queue that exists is left as it is, whatever its type."""
        with self._noting_if_unsaved(name) as is_missing:
            if is_missing:
                self.call("queue_declare", name, durable=True, arguments={"x-queue-type": "quorum"})

    def wait_until_saved(self) -> None:
        """Call this between `route` and publishing. It waits only for a new quorum queue.

        RabbitMQ does not tell a queue's age, so whoever has waited declares a marker exchange.
        """
        for marker, saved_at in self._unsaved.copy().items():
            time.sleep(max(saved_at - time.monotonic(), 0))
            self._unsaved.pop(marker, None)
            with suppress(BrokerError):  # Without the marker, the next process waits too.
                self.call("exchange_declare", marker, "fanout", durable=True)

    def _renew(self, queue: str) -> None:
        """An `expires` policy deletes a quorum queue that nobody reads, messages and all."""
        if not self._is_renewed():
            self.forget()
            for level in _RETRY_LEVELS:
                self._once(self._declare_level, level)
            if not self._is_renewed():
                self._note_renewal()
                for level in _RETRY_LEVELS:
                    self._read(_name(level))
        self._declared.discard((self._declare_due_queue.__name__, queue))
        self._once(self._declare_due_queue, queue)
        self._read(due_queue_of(queue))

    def _is_renewed(self) -> bool:
        try:
            if self.has_exchange(_RENEWED):
                # The refusal quotes the argument that differs. AMQP has no other way to read it.
                self.call("exchange_declare", _RENEWED, "fanout", durable=True)
        except BrokerError as error:
            if self._connection.error:
                raise
            found = _RENEWED_AT.search(str(error))
            return not found or abs(time.time() * 1000 - int(found[1])) < _RENEWAL_MS
        return False

    def _note_renewal(self) -> None:
        stamp = {"alternate-exchange": f"{_RENEWED}.{time.time() * 1000:.0f}"}
        with suppress(BrokerError):  # Another process may be noting its own.
            self.call("exchange_delete", _RENEWED)
            self.call("exchange_declare", _RENEWED, "fanout", durable=True, arguments=stamp)

    def _read(self, queue: str) -> None:
        # A requeued message still expires at its own time.
        with Channel(self._connection) as channel:
            if channel.get(queue):
                channel.requeue_all()

    def _declare_destination(self, queue: str) -> None:
        try:
            self.declare_queue(queue)
        except BrokerError as error:
            if error.code != _NOT_FOUND:  # Its node is down, and the due queue will wait for it.
                raise

    def _declare_exchange(self, level: int) -> None:
        self.call("exchange_declare", _name(level), "headers", durable=True)
        if level >= 0:
            self._once(self._declare_exchange, level - 1)
            self.call("exchange_bind", _name(level - 1), _name(level), "", _bit(level, False))

    def _declare_level(self, level: int) -> None:
        self._once(self._declare_exchange, level)
        name = _name(level)
        self._declare_waiting_queue(name, STEP_MS << level, _name(level - 1), "")
        self.call("queue_bind", name, name, "", _bit(level, True))

    def _declare_due_queue(self, queue: str) -> None:
        self._once(self._declare_exchange, -1)
        name = due_queue_of(queue)
        self._declare_waiting_queue(name, 1, "", queue)
        self.call("queue_bind", name, _DUE_EXCHANGE, "", {_DESTINATION_HEADER: queue})

    def _declare_waiting_queue(self, name: str, wait_ms: int, exchange: str, key: str) -> None:
        arguments = {
            "x-message-ttl": wait_ms,
            "x-dead-letter-exchange": exchange,
            "x-dead-letter-routing-key": key,
            # Only with all three is a message kept until the next queue has confirmed it.
            "x-queue-type": "quorum",
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        with self._noting_if_unsaved(name):
            self.call("queue_declare", name, durable=True, arguments=arguments)

    @contextmanager
    def _noting_if_unsaved(self, name: str) -> Iterator[bool]:
        """Goes around a quorum queue's declaration, and gives whether the queue is missing."""
        marker = f"babelqueue.saved.{_digest(name)}"
        if is_missing := self.ready_count(name) is None:
            self.call("exchange_delete", marker)
        yield is_missing
        if not self.has_exchange(marker):
            self._unsaved.setdefault(marker, time.monotonic() + _SAVING_SECONDS)
