"""The seam that every transport implements: small, batched and in bytes."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from msgspec import Struct

from babelqueue import exceptions
from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import BLANK, to_bytes, well_formed
from babelqueue.exceptions import (
    ConfigurationError,
    ConsumerLostError,
    LeaseLostError,
    UnsupportedError,
)
from babelqueue.transports.admin import Admin
from babelqueue.transports.forks import reset_after_fork
from babelqueue.transports.messages import (
    NO_HEADERS,
    Action,
    Delivery,
    Failure,
    Outgoing,
    ReceivedMessage,
    Settlement,
)

MAX_MESSAGE_BYTES = 16 * 2**20
BATCH_BYTES = 2**20
"""One `reserve` takes no further message once it has this many bytes."""


class Traits(Struct, frozen=True, kw_only=True):
    """How a transport differs from the others, as data."""

    name: str
    """For errors: "Redis (Laravel layout)"."""
    system: str = "babelqueue"
    """The broker's name in OpenTelemetry's `messaging.system`."""
    group: str | None = None
    """The consumer group that it reads in, on a broker that has them."""
    renew_every: float | None
    """Seconds between renewals of held deliveries; None if leases never lapse."""
    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_delay: float = math.inf
    retry_delays: tuple[float, ...] = ()
    """Seconds after each failure, if the broker sets them and ignores the app's backoff."""
    headers: bool = True
    keys: bool = False
    """Whether messages may have keys. The worker runs those that share one in order."""
    placement: bool = False
    """Whether it honours `Placement`, and commits a batch all or none."""
    counts_receives: bool = False
    """Whether the broker counts every receive as an attempt, so that a release uses one."""
    unrecorded_poison: Action = Action.ACK
    """What becomes of poison when dead-lettering is off."""
    unrecorded_version: Action = Action.ACK
    """What becomes of an unsupported schema version when dead-lettering is off."""


class Consumer(ABC):
    """Reads one queue, for one thread at a time.

    A `TransportError` from any method means "call again later", and receipts stay good.
    A `ConsumerLostError` means that they are void: close this consumer and open another.
    """

    has_lasting_receipts = False
    """Whether a lease outlives its consumer, so that another process can settle it."""
    is_stopping: Callable[[], bool] = staticmethod(lambda: False)
    """Set by the worker. A `reserve` that must outlast `wait` gives up once this is true."""

    @abstractmethod
    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        """Lease up to `limit` messages. Return as soon as there is one, or after `wait` seconds.

        The worker cannot settle while it waits here, so `wait` must be kept to the millisecond.
        """

    @abstractmethod
    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        """Extend the leases, and return the deliveries that are no longer ours."""

    @abstractmethod
    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        """Apply each settlement. A stale receipt changes nothing and fails as `LeaseLostError`."""

    def flush(self) -> None:  # noqa: B027
        """For a consumer that tells its broker of settlements later: do so now, or raise."""

    @abstractmethod
    def close(self) -> None:
        """Never raises. Unsettled deliveries come back, at the latest when their leases lapse."""

    def write_receipt(self, delivery: Delivery) -> str:
        """One short word, for `read_receipt` on any consumer of the same queue."""
        raise UnsupportedError("this transport's receipts end with their connection")

    def read_receipt(self, text: str) -> Delivery:
        """The delivery, to settle. Raises `LeaseLostError`, or `ValueError` if it is no receipt."""
        raise UnsupportedError("this transport's receipts end with their connection")


class Transport(ABC):
    """A broker. Thread-safe and fork-safe; connects on first use, and again after `close`."""

    traits: Traits
    admin: Admin

    def __init__(self) -> None:
        self._forget_raw_consumers()
        reset_after_fork(self._forget_raw_consumers)

    @abstractmethod
    def send(self, messages: Sequence[Outgoing]) -> None:
        """Return once the broker has them all, or raise `PublishError` naming the unconfirmed."""

    @abstractmethod
    def open(self, queue: str) -> Consumer: ...

    @abstractmethod
    def disconnect(self) -> None:
        """Drop the transport's own connections. Never raises."""

    def dead_letter_queue(self, queue: str, suffix: str | None = None) -> str:
        return queue + (suffix or ".dlq")

    def subscriber_queue(self, queue: str, subscriber: str) -> str:
        return f"{queue}.{subscriber}"

    def duplicate_of(self, queue: str, dedupe_key: str) -> str | None:
        """The id of the waiting or running message with that key."""
        return None

    def check(self, message: Outgoing) -> None:
        """Refuse a new message that this broker cannot carry, before anything is sent."""
        traits = self.traits
        check_queue_name(message.queue)
        if len(message.body) > traits.max_message_bytes:
            raise exceptions.too_large(
                f"the message is {len(message.body):,} bytes and the limit on {traits.name} is "
                f"{traits.max_message_bytes:,}"
            )
        if message.headers and not traits.headers:
            raise UnsupportedError(f"{traits.name} has no room for headers; use meta instead")
        if message.key is not None and not traits.keys:
            raise UnsupportedError(f"{traits.name} cannot order messages by key; leave key out")
        if message.placement and not traits.placement:
            raise UnsupportedError(
                f"priority, ttl, dedupe_key and id need the embedded queue, not {traits.name}"
            )
        if message.delay > traits.max_delay:
            raise UnsupportedError(
                f"{traits.name} can delay a message by at most {traits.max_delay:g} s, "
                f"not {message.delay:g} s"
            )

    def close(self) -> None:
        with self._raw_lock:
            while self._raw_consumers:
                consumer, lock = self._raw_consumers.popitem()[1]
                with lock:
                    consumer.close()
        self.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def publish(
        self, queue: str, body: str | bytes, *, headers: Mapping[str, str] = NO_HEADERS
    ) -> None:
        """Send a finished body as it is."""
        self._send_raw(queue, body, 0, headers)

    def publish_delayed(self, queue: str, body: str | bytes, seconds: float) -> None:
        self._send_raw(queue, body, seconds)

    def pop(self, queue: str, timeout: float = 1.0) -> ReceivedMessage | None:
        """Reserve one message. Its lease is not renewed, so `ack` it before that lapses."""
        with self._raw_lock:
            if queue not in self._raw_consumers:
                self._raw_consumers[queue] = self.open(check_queue_name(queue)), threading.Lock()
            consumer, lock = self._raw_consumers[queue]
        with lock:
            try:
                reserved = consumer.reserve(1, timeout)
            except ConsumerLostError:
                self._raw_consumers.pop(queue, None)
                consumer.close()
                raise
        if not reserved:
            return None
        delivery = reserved[0]
        body = delivery.body.decode(errors="surrogateescape")
        return ReceivedMessage(body, queue, (consumer, delivery), dict(delivery.headers))

    def ack(self, message: ReceivedMessage) -> None:
        """Remove a popped message. A late or repeated call changes nothing."""
        consumer: Consumer
        consumer, delivery = message.handle
        current, lock = self._raw_consumers.get(message.queue, (None, self._raw_lock))
        with lock:
            if current is not consumer:
                return
            for failure in consumer.settle([Settlement(Action.ACK, delivery)]):
                if not isinstance(failure.error, LeaseLostError):
                    raise failure.error

    def _send_raw(
        self, queue: str, body: str | bytes, delay: float, headers: Mapping[str, str] = NO_HEADERS
    ) -> None:
        raw = to_bytes(body)
        delay = exceptions.seconds("the delay", delay)
        message = Outgoing(queue, raw, summarize(raw), check_headers(headers), None, delay)
        self.check(message)
        self.send([message])

    def _forget_raw_consumers(self) -> None:
        self._raw_lock = threading.Lock()
        self._raw_consumers: dict[str, tuple[Consumer, threading.Lock]] = {}


def check_queue_name(queue: str) -> str:
    if not isinstance(queue, str) or not queue.strip(BLANK) or not queue.isprintable():
        raise ConfigurationError(f"a queue's name must be printable text, not {queue!r}")
    return queue


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A copy of `headers`, whose names and values must be well-formed text."""
    if not isinstance(headers, Mapping):
        raise ConfigurationError(f"headers must be a mapping, not {type(headers).__name__}")
    checked = {}
    for name, value in headers.items():
        if type(name) is type(value) is str and name.isascii() and value.isascii():
            checked[name] = value
        else:
            plain_name = check_text(f"the name of header {name!r}", name)
            checked[plain_name] = check_text(f"the value of header {name!r}", value)
    return checked


def check_text(what: str, value: object) -> str:
    """`value` as a plain `str`, if it is text that UTF-8 can hold."""
    if not isinstance(value, str):
        raise ConfigurationError(f"{what} must be text, not {type(value).__name__}")
    if (plain := well_formed(value)) != value:
        raise ConfigurationError(f"{what} has a lone surrogate, which UTF-8 cannot hold")
    return plain
