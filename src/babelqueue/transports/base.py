"""The seam that every transport implements: small, batched and in bytes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

from babelqueue import exceptions
from babelqueue.backends import Backend
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.closing import Closeable
from babelqueue.core.features import MAX_MESSAGE_BYTES, Feature, Traits
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import (
    NO_HEADERS,
    Action,
    Duplicates,
    Outgoing,
    ReceivedMessage,
    Settlement,
)
from babelqueue.core.validation import check_headers, check_queue_name
from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import to_bytes
from babelqueue.exceptions import LeaseLostError, UnsupportedError
from babelqueue.transports.admin import Admin
from babelqueue.transports.browser import Browser
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.direct import DirectInsert
from babelqueue.transports.session import RawReceipt, Session
from babelqueue.transports.storage import Storage

__all__ = ["BATCH_BYTES", "MAX_MESSAGE_BYTES", "Consumer", "Feature", "Traits", "Transport"]

# A field of `EnqueueOptions`, what users call it, and the feature that it needs.
_OPTION_FEATURES = [
    ("priority", "priority", Feature.PRIORITY),
    ("ttl", "ttl", Feature.EXPIRY),
    ("dedupe_key", "dedupe_key", Feature.DEDUPE),
    ("own_id", "id", Feature.OWN_IDS),
    ("max_pending", "max_pending", Feature.BACKPRESSURE),
]


class StartedSend(ABC):
    """One message that has been written to the broker, whose reply has not been read."""

    @abstractmethod
    def fileno(self) -> int:
        """The socket on which the reply will come."""

    @abstractmethod
    def finish_if_confirmed(self) -> bool:
        """Never blocks. False if the reply has not come yet, or only `finish` can read it."""

    @abstractmethod
    def finish(self) -> bool:
        """Wait for the reply, and raise as `send` does. False if the message needs a `send`."""


class Transport(Closeable):
    """A broker. Thread-safe and fork-safe; connects on first use, and again after `close`."""

    traits: Traits
    admin: Admin
    backend: Backend | None = None
    """Set by a transport whose server can also be the app's state store."""
    browser: Browser | None = None
    """Set by a transport that has `Feature.BROWSING`."""
    storage: Storage | None = None
    """Set by a transport that has `Feature.STORAGE`."""
    direct: DirectInsert | None = None
    """Set by a transport that can insert on a caller's connection to its database."""

    def __init__(self) -> None:
        self._forget_raw_sessions()
        reset_after_fork(self._forget_raw_sessions)

    @abstractmethod
    def send(self, messages: Sequence[Outgoing]) -> Duplicates | None:
        """Return once the broker has them all, or raise `PublishError` naming the unconfirmed.

        It must not change the messages. None means that there were no duplicates.
        """

    @abstractmethod
    def open(self, queue: str) -> Consumer: ...

    @abstractmethod
    def disconnect(self) -> None:
        """Drop the transport's own connections. Never raises."""

    def start_send(self, message: Outgoing) -> StartedSend | None:
        """For `apublish`: write the message if that cannot block, or else return None."""
        return None

    def dead_letter_queue(self, queue: str, suffix: str | None = None) -> str:
        return queue + (suffix or ".dlq")

    def subscriber_queue(self, queue: str, subscriber: str) -> str:
        return f"{queue}.{subscriber}"

    def duplicate_of(self, queue: str, dedupe_key: str) -> str | None:
        """The id of the waiting or running message with that key."""
        return None

    def end_next_delay(self, queues: Sequence[str]) -> bool | None:
        """For tests: make the next delayed message due. False if none is; None if it cannot."""
        return self.storage.end_next_delay(queues) if self.storage else None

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
        if message.key is not None:
            traits.require(Feature.ORDERED_KEYS, "key")
        if options := message.options:
            for field, name, feature in _OPTION_FEATURES:
                if getattr(options, field):
                    traits.require(feature, name)
        if message.delay > traits.max_delay:
            raise UnsupportedError(
                f"{traits.name} can delay a message by at most {traits.max_delay:g} s, "
                f"not {message.delay:g} s"
            )

    def close(self) -> None:
        while self._raw_sessions:
            self._raw_sessions.popitem()[1].close()
        self.disconnect()

    def publish(
        self, queue: str, body: str | bytes, *, headers: Mapping[str, str] = NO_HEADERS
    ) -> None:
        """Send a finished body as it is."""
        self._send_raw(queue, body, 0, headers)

    def publish_delayed(self, queue: str, body: str | bytes, seconds: float) -> None:
        self._send_raw(queue, body, seconds)

    def pop(self, queue: str, timeout: float = 1.0) -> ReceivedMessage | None:
        """Reserve one message. Its lease is not renewed, so `ack` it before that expires."""
        session = self._raw_sessions.get(check_queue_name(queue))
        session = session or self._raw_sessions.setdefault(queue, Session(self, queue))
        if not (delivery := session.reserve_one(timeout)):
            return None
        body = delivery.body.decode(errors="surrogateescape")
        return ReceivedMessage(body, queue, RawReceipt(session, delivery), dict(delivery.headers))

    def ack(self, message: ReceivedMessage) -> None:
        """Remove a popped message. A late or repeated call changes nothing."""
        receipt: RawReceipt = message.handle
        if self._raw_sessions.get(message.queue) is receipt.session:
            with suppress(LeaseLostError):
                receipt.session.settle_now(Settlement(Action.ACK, receipt.delivery), flush=False)

    def _send_raw(
        self, queue: str, body: str | bytes, delay: float, headers: Mapping[str, str] = NO_HEADERS
    ) -> None:
        raw = to_bytes(body)
        delay = exceptions.seconds("the delay", delay)
        message = Outgoing(queue, raw, summarize(raw), check_headers(headers), None, delay)
        self.check(message)
        self.send([message])

    def _forget_raw_sessions(self) -> None:
        self._raw_sessions: dict[str, Session] = {}
