"""Looking up and declaring queues."""

import logging
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pika.channel import Channel as RawChannel

from babelqueue.transports.amqp.connections import Channel, Connection
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.mapping import SHORT_STRING_BYTES

_MISSING = "NOT_FOUND - no "
"""The same code with any other text is an outage, such as "home node is down"."""
_REFUSED = 403, 406
_MISMATCH = re.compile(
    r"inequivalent arg '(?P<name>x-[\w-]+)'.* but current is (?:the value )?'(?P<value>.*?)'"
    r"(?: of type '(?P<type>\w+)')?$"
)
_INTERNAL_QUEUE_EXPIRY_MS = 7 * 24 * 3600 * 1000

_asking: weakref.WeakSet[Any] = weakref.WeakSet()
"""pika's channels on which a refusal is the answer to a question, and no cause for its warning."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    channels = [each for each in record.args or () if isinstance(each, RawChannel)]
    return record.levelno != logging.WARNING or not any(each in _asking for each in channels)


logging.getLogger("pika.channel").addFilter(_is_worth_logging)


class Topology:
    """Declares each thing once for a connection. Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._declared: set[tuple[object, ...]] = set()

    def ready_count(self, queue: str) -> int | None:
        """None if there is no such queue."""
        found = self._look_up(queue)
        return None if found is None else int(found.message_count)

    def consumer_count(self, queue: str) -> int:
        found = self._look_up(queue)
        return 0 if found is None else int(found.consumer_count)

    def has_exchange(self, exchange: str) -> bool:
        return self._find("exchange_declare", exchange) is not None

    def arguments_of(self, queue: str) -> dict[str, Any]:
        """What an existing queue was declared with, as far as the broker will say.

        AMQP cannot ask for that, but each refused declaration names one argument that differs.
        """
        # With no type, a declaration would match a queue of the vhost's default type.
        known: dict[str, Any] = {"x-queue-type": "classic"}
        while True:
            try:
                self.call("queue_declare", queue, durable=True, arguments=known)
                return known
            except BrokerError as error:
                if error.code not in _REFUSED:
                    raise
                found = _MISMATCH.search(str(error))
                if not found or known.get(found["name"]) == (value := _value_in(found)):
                    return known
                known[found["name"]] = value

    def ensure_queue(self, queue: str) -> None:
        self._once(self.declare_queue, queue)

    def forget(self) -> None:
        """Something was deleted, so look at everything again."""
        self._declared = set()

    def declare_queue(self, queue: str) -> None:
        # Declaring a queue that exists fails unless every argument is the same.
        if self.ready_count(queue) is None:
            self.call("queue_declare", queue, durable=True)

    def declare_internal_queue(self, name: str) -> int:
        """Declare a queue for our own bookkeeping, and return how many messages it has.

        It expires, in case nobody lives to delete it.
        """
        arguments = {"x-queue-type": "classic", "x-expires": _INTERNAL_QUEUE_EXPIRY_MS}
        found = self.call("queue_declare", name, durable=True, arguments=arguments)
        self._declared.add((self.declare_queue.__name__, name))
        return int(found.message_count)

    def delete_queue(self, queue: str) -> None:
        self._declared.discard((self.declare_queue.__name__, queue))
        self.call("queue_delete", queue)

    def call(self, method: str, *arguments: object, **options: object) -> Any:
        return self._use(lambda channel: channel.call(method, *arguments, **options))

    def _look_up(self, queue: str) -> Any:
        if len(queue.encode()) > SHORT_STRING_BYTES:
            raise BrokerError(f"a name has at most {SHORT_STRING_BYTES} bytes; shorten it")
        return self._find("queue_declare", queue)

    def _find(self, declare: str, name: str) -> Any:
        try:
            return self.call(declare, name, passive=True)
        except BrokerError as error:
            if not str(error).startswith(_MISSING):
                raise
            return None

    def _once(self, declare: Callable[[Any], None], subject: object) -> None:
        key = (declare.__name__, subject)
        if key not in self._declared:
            declare(subject)
            self._declared.add(key)

    def _use(self, action: Callable[[Channel], Any]) -> Any:
        # A refusal closes the channel, so nothing else uses it meanwhile.
        with self._lock:
            if self._channel is None or self._channel.error:
                self._channel = Channel(self._connection)
                _asking.add(self._channel.raw)
            return action(self._channel)


def is_quorum(arguments: dict[str, Any]) -> bool:
    return bool(arguments["x-queue-type"] == "quorum")


def _value_in(mismatch: re.Match[str]) -> object:
    text = mismatch["value"]
    if mismatch["type"] == "longstr":
        return text
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.removeprefix("-").isdecimal() else text
