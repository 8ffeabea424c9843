"""The queues and exchanges that we declare, and the way of a delayed message through them.

RabbitMQ expires messages only at the head of a queue, so each delay queue has one fixed wait:
0.1 s, 0.2 s, 0.4 s and so on. A delay is a binary number of steps. Each level's exchange puts a
message in its queue if that bit's header is 1, and passes it down if it is 0. At the bottom it
enters its own queue's `.due` queue, so that a full or missing queue holds up no other's delays.
"""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.links import Channel, Link
from babelqueue.transports.amqp.projection import DELAY_HEADER, SHORT_STRING_BYTES, Parcel

STEP_MS = 100
LEVELS = 26
"""One more would pass the longest expiry that RabbitMQ 3 accepts."""
MAX_DELAY = (2**LEVELS - 1) * STEP_MS // 1000
DUE_SUFFIX = ".due"
_DUE_EXCHANGE = "babelqueue.delay.due"
_NOT_FOUND = 404
_SAVING_SECONDS = 1.0
"""A broker that is killed this soon after it made a quorum queue can forget what that confirmed."""
_TALLY_EXPIRY_MS = 7 * 24 * 3600 * 1000


def levels_of(delay: float) -> list[int]:
    """The levels whose waits add up to `delay`, rounded up to a step."""
    steps = math.ceil(min(delay, MAX_DELAY) * 1000 / STEP_MS)
    return [level for level in range(LEVELS) if steps >> level & 1]


def _name(level: int) -> str:
    return f"babelqueue.delay.{STEP_MS << level}ms" if level >= 0 else _DUE_EXCHANGE


def _bit(level: int, is_set: bool) -> dict[Any, str]:
    return {f"{DELAY_HEADER}{level}": "1" if is_set else "0"}


class Topology:
    """Declares each thing once for a connection. Thread-safe."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._declared: set[tuple[object, ...]] = set()
        self._unsaved: dict[str, float] = {}
        """The seals that are still to be declared, and when."""

    def ready_count(self, queue: str) -> int | None:
        """None if there is no such queue."""
        found = self._look_up(queue)
        return None if found is None else int(found.message_count)

    def consumer_count(self, queue: str) -> int:
        found = self._look_up(queue)
        return 0 if found is None else int(found.consumer_count)

    def _look_up(self, queue: str) -> Any:
        if len(queue.encode()) > SHORT_STRING_BYTES:
            raise BrokerError(f"a name has at most {SHORT_STRING_BYTES} bytes; shorten it")
        return self._find("queue_declare", queue)

    def _find(self, declare: str, name: str) -> Any:
        try:
            return self._call(declare, name, passive=True)
        except BrokerError as error:
            if error.code != _NOT_FOUND:
                raise
            return None

    def ensure_queue(self, queue: str) -> None:
        self._once(self.declare_queue, queue)

    def route(self, parcel: Parcel) -> str:
        """Declare what `parcel` will pass, add the headers that steer it, and name its exchange."""
        self.ensure_queue(parcel.queue)
        if not parcel.delay:
            return ""
        levels = levels_of(parcel.delay)
        self._once(self._declare_due_queue, parcel.queue)
        for level in levels:
            self._once(self._declare_level, level)
        headers = parcel.properties.headers = dict(parcel.properties.headers or {})
        for level in range(levels[-1] + 1):
            headers.update(_bit(level, level in levels))
        parcel.properties.expiration = None  # It would end the wait early.
        return _name(levels[-1])

    def wait_until_saved(self) -> None:
        """Call this between `route` and publishing. It waits only for a new delay queue.

        A queue does not tell its age, so whoever has waited declares a seal: an unused exchange.
        """
        for seal, saved_at in self._unsaved.copy().items():
            time.sleep(max(saved_at - time.monotonic(), 0))
            self._unsaved.pop(seal, None)
            with suppress(BrokerError):  # Then the next process waits too.
                self._call("exchange_declare", seal, "fanout", durable=True)

    def forget(self) -> None:
        """Something was deleted, so look at everything again."""
        self._declared = set()

    def declare_queue(self, queue: str) -> None:
        # Declaring a queue that exists fails unless every argument is the same.
        if self.ready_count(queue) is None:
            self._call("queue_declare", queue, durable=True)

    def declare_tally(self, name: str) -> int:
        """Returns how many messages it has. It expires, in case nobody lives to delete it."""
        arguments = {"x-queue-type": "classic", "x-expires": _TALLY_EXPIRY_MS}
        found = self._call("queue_declare", name, durable=True, arguments=arguments)
        self._declared.add((self.declare_queue.__name__, name))
        return int(found.message_count)

    def delete_queue(self, queue: str) -> None:
        self._declared.discard((self.declare_queue.__name__, queue))
        self._call("queue_delete", queue)

    def _declare_exchange(self, level: int) -> None:
        if level < 0:
            self._call("exchange_declare", _DUE_EXCHANGE, "direct", durable=True)
            return
        self._once(self._declare_exchange, level - 1)
        self._call("exchange_declare", _name(level), "headers", durable=True)
        self._call("exchange_bind", _name(level - 1), _name(level), "", _bit(level, False))

    def _declare_level(self, level: int) -> None:
        self._once(self._declare_exchange, level)
        name = _name(level)
        self._declare_waiting_queue(name, STEP_MS << level, _name(level - 1))
        self._call("queue_bind", name, name, "", _bit(level, True))

    def _declare_due_queue(self, queue: str) -> None:
        self._once(self._declare_exchange, -1)
        self._declare_waiting_queue(queue + DUE_SUFFIX, 1, "")
        self._call("queue_bind", queue + DUE_SUFFIX, _DUE_EXCHANGE, queue)

    def _declare_waiting_queue(self, name: str, wait_ms: int, next_exchange: str) -> None:
        arguments = {
            "x-message-ttl": wait_ms,
            "x-dead-letter-exchange": next_exchange,
            # Only with all three is a message kept until the next queue has confirmed it.
            "x-queue-type": "quorum",
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        seal = f"babelqueue.saved.{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        if self.ready_count(name) is None:
            self._call("exchange_delete", seal)
        self._call("queue_declare", name, durable=True, arguments=arguments)
        if self._find("exchange_declare", seal) is None:
            self._unsaved[seal] = time.monotonic() + _SAVING_SECONDS

    def _once(self, declare: Callable[[Any], None], subject: object) -> None:
        key = (declare.__name__, subject)
        if key not in self._declared:
            declare(subject)
            self._declared.add(key)

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        # A refusal closes the channel, so nothing else uses it meanwhile.
        with self._lock:
            if self._channel is None or self._channel.error:
                self._channel = Channel(self._link)
            return self._channel.call(method, *arguments, **options)
