"""Turns payloads into checked messages, and sends them."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from msgspec.structs import replace

from babelqueue.core.cleartext import digest
from babelqueue.core.context import current_call
from babelqueue.core.features import MAX_MESSAGE_BYTES, Feature
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import (
    NO_DUPLICATES,
    NO_HEADERS,
    Duplicates,
    EnqueueOptions,
    JobOptions,
    Outgoing,
)
from babelqueue.core.middleware import Chain, Draft
from babelqueue.core.validation import check_count, check_headers, check_queue_name
from babelqueue.envelope import writing
from babelqueue.envelope.expiry import with_expiry
from babelqueue.envelope.extensions import with_extensions
from babelqueue.envelope.rules import SCHEMA_VERSION, SOURCE_LANG
from babelqueue.envelope.summary import Summary
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import ConfigurationError, seconds
from babelqueue.publishing.options import (
    PublishOptions,
    enqueue_options,
    job_options,
    key_bytes,
    refuse_unknown,
    unless_default,
)
from babelqueue.transports.base import Transport

if TYPE_CHECKING:
    from babelqueue.publishing.async_batcher import AsyncBatcher
    from babelqueue.transports.direct import Work

Subscribers = Mapping[str, Sequence[str]]

_publishers: "WeakValueDictionary[int, Publisher]" = WeakValueDictionary()


class OpenTransaction(Protocol):
    def applies_to(self, publisher: "Publisher") -> bool: ...
    def keep(self, publisher: "Publisher", messages: Sequence[Outgoing]) -> Duplicates | None: ...


class Destination(Protocol):
    """Where a publish puts its messages: the `Publisher`, or the caller's own connection."""

    def send(self, messages: Sequence[Outgoing]) -> Duplicates: ...
    def send_async(self, messages: Sequence[Outgoing]) -> Awaitable[Duplicates]: ...


class Tracking(Protocol):
    def is_tracked(self, message: Outgoing) -> bool: ...
    def inserted(self, messages: Sequence[Outgoing]) -> "Work[None]": ...


RolledBack = Callable[[], bool]
"""Says whether the database transaction that was open at some moment has since rolled back."""

Reviving = Callable[[Sequence[Outgoing]], Callable[[Sequence[Outgoing]], None]]
"""Is called before dead letters are sent again. Its result is called with those that were."""

current_transaction: ContextVar[OpenTransaction | None] = ContextVar("transaction", default=None)


def publisher_of(transport: Transport) -> "Publisher | None":
    """The publisher of the first app that was made on `transport`, while that app lives."""
    return _publishers.get(id(transport))


class Publisher:
    """Sends an app's messages through its transactions and middleware to its transport."""

    def __init__(
        self,
        transport: Transport,
        queue: str,
        middlewares: Chain,
        subscribers: Subscribers,
        max_pending: int | None,
        writer_on: "Callable[[Publisher, object], Destination]",
    ) -> None:
        self.writer_on = writer_on
        """Gives the destination for a `connection=`."""
        self.watch_for_rollback: Callable[[], RolledBack | None] = lambda: None
        """Replaced by a framework whose transactions a publish joins without being told to."""
        self.require_state: Callable[[str], object] = lambda needed_by: None
        """Set by the app: prepares the features that need a state store, or refuses them."""
        self.reviving: Reviving = lambda messages: lambda sent: None
        """Set by the app, so that a redrive can update the status of tracked jobs."""
        self.tracking: Tracking | None = None
        """Set by the app, once it uses a feature that needs a state store."""
        self.transport = transport
        self.queue = queue
        self.queues: Mapping[str, str] = {}
        """By URN, for those that do not go to `queue` by default."""
        self.max_pending = None if max_pending is None else check_count("max_pending", max_pending)
        self.middlewares = middlewares
        self.encoding_limit = max(transport.traits.max_message_bytes, MAX_MESSAGE_BYTES)
        """Encoding stops here. It may exceed the broker's limit, so that errors can give sizes."""
        if max_pending:
            transport.traits.require(Feature.BACKPRESSURE, "max_pending")
        self.fan_out: dict[str, dict[str, str]] = {}
        """For a queue with subscribers, each one's name and own queue."""
        for topic, names in subscribers.items():
            if isinstance(names, str) or not names:
                raise ConfigurationError(f"the subscribers of {topic!r} must be a list of names")
            self.fan_out[topic] = {
                name: transport.subscriber_queue(topic, check_queue_name(name)) for name in names
            }
        self._batcher: AsyncBatcher | None = None
        reset_after_fork(self._forget_batcher)
        _publishers.setdefault(id(transport), self)

    def switch_to(self, transport: Transport) -> None:
        if publisher_of(self.transport) is self:
            del _publishers[id(self.transport)]  # Another app's transport may come to have that id.
        self.transport, self._batcher = transport, None
        _publishers.setdefault(id(transport), self)

    def queue_of(self, urn: str) -> str:
        return self.queues.get(urn, self.queue) if isinstance(urn, str) else self.queue

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        """Send now, or when the open transaction commits."""
        transaction = current_transaction.get()
        if transaction is not None and (expected := transaction.keep(self, messages)) is not None:
            return expected
        for defer in self.middlewares.defer:
            if (expected := defer(messages)) is not None:
                return expected
        return self.send_now(messages)

    def send_now(self, messages: Sequence[Outgoing]) -> Duplicates:
        try:
            duplicates = self.transport.send(messages) or NO_DUPLICATES
        except BaseException as error:
            self.announce(messages, NO_DUPLICATES, error)
            raise
        self.announce(messages, duplicates)
        return duplicates

    def send_async(self, messages: Sequence[Outgoing]) -> Awaitable[Duplicates]:
        transaction = current_transaction.get()
        if transaction is not None and transaction.applies_to(self):
            from babelqueue.core.threads import in_thread, short_calls

            # In a thread, because the transaction may ask the broker about a dedupe_key.
            return in_thread(short_calls, self.send, messages)
        if not self._batcher:
            from babelqueue.publishing.async_batcher import AsyncBatcher  # asyncio imports slowly

            self._batcher = AsyncBatcher(self.transport, self.middlewares)
        return self._batcher.send(messages)

    def announce(
        self,
        messages: Sequence[Outgoing],
        duplicates: Duplicates,
        error: BaseException | None = None,
        *,
        is_committed: bool = True,
    ) -> None:
        """Tell the middleware how a send ended."""
        if self.middlewares.confirmed and is_committed:
            self.middlewares.confirm(messages, duplicates, error)
        for published in self.middlewares.published:
            published(messages, duplicates, error)

    def _forget_batcher(self) -> None:
        self._batcher = None


class Publication:
    """One call of `publish` or `publish_many`, with its options checked once."""

    # No defaults here, since Python reads an instance's own attributes much faster.
    options: EnqueueOptions | None
    job_options: JobOptions | None
    identity: tuple[str, float] | None
    """An id and a time of creation, for a message that is to be the same if it is sent again."""
    _trace_id: str | None
    _meta: Mapping[str, Any] | None
    _envelope_ttl: float | None
    """The ttl, if the broker cannot keep it."""
    _key: bytes | None

    def __init__(self, publisher: Publisher, urn: str, options: PublishOptions) -> None:
        self.publisher = publisher
        self.destination: Destination = publisher
        self.options = self.job_options = self.identity = self._envelope_ttl = None
        self._trace_id = self._meta = self._key = None
        self._delay, self._headers = 0.0, NO_HEADERS
        self._urn = urn
        self.queue = publisher.queue_of(urn) if publisher.queues else publisher.queue
        if options or publisher.max_pending:
            self._apply_options(options)
        if not self._trace_id and (call := current_call.get()):
            self._trace_id = well_formed(call.envelope.trace_id)

    def messages(self, data: Any) -> list[Outgoing]:
        """One message, or a copy for each subscriber."""
        draft = Draft(self._urn, data, self.queue, self._trace_id, self._meta, self._headers)
        if self.publisher.middlewares.publishing:
            return self.publisher.middlewares.encode(draft, self._encode)
        return self._encode(draft)

    def messages_as_given(self, data: Any) -> list[Outgoing]:
        """Without the middleware, for a message that went through it before it was stored."""
        return self._encode(
            Draft(self._urn, data, self.queue, self._trace_id, self._meta, self._headers)
        )

    def _encode(self, draft: Draft) -> list[Outgoing]:
        envelope = writing.make(
            draft.urn, draft.data, draft.queue, draft.trace_id, draft.meta, time.time()
        )
        meta = envelope["meta"]
        if self.options and self.options.own_id:
            meta["id"] = self.options.own_id
        if self.identity:
            meta["id"], meta["created_at"] = self.identity[0], int(self.identity[1] * 1000)
        if self._envelope_ttl:
            envelope["meta"] = with_expiry(meta, self._envelope_ttl)
        if draft.queue not in self.publisher.fan_out:
            return [self._message(envelope, draft)]
        copies = []
        for name, queue in self.publisher.fan_out[draft.queue].items():
            envelope["meta"] = envelope["meta"] | {"queue": queue, "subscriber": name}
            copies.append(self._message(envelope, draft))
        return copies

    def _message(self, envelope: dict[str, Any], draft: Draft) -> Outgoing:
        urn, trace_id, meta = envelope["job"], envelope["trace_id"], envelope["meta"]
        body = writing.serialise(envelope, self.publisher.encoding_limit, not draft.meta)
        summary = Summary(
            urn, trace_id, meta["id"], SOURCE_LANG, SCHEMA_VERSION, meta["created_at"], 0
        )
        message = Outgoing(
            meta["queue"],
            body,
            summary,
            draft.headers,
            self._key,
            self._delay,
            self.options,
            self.job_options,
        )
        self.publisher.transport.check(message)
        return message

    def _apply_options(self, options: PublishOptions) -> None:
        refuse_unknown(options)
        queue, delay = options.get("queue"), options.get("delay")
        key, headers = options.get("key"), options.get("headers")
        self.queue = self.queue if queue is None else check_queue_name(queue)
        self._trace_id = options.get("trace_id")
        self._meta = options.get("meta")
        self._delay = 0.0 if delay is None else seconds("delay", delay)
        self._key = None if key is None else key_bytes(key)
        self._headers = NO_HEADERS if headers is None else check_headers(headers)
        self.options = enqueue = enqueue_options(options, self.publisher.max_pending)
        features = self.publisher.transport.traits.features
        if enqueue and enqueue.ttl and Feature.EXPIRY not in features:
            self._envelope_ttl = enqueue.ttl
            self.options = unless_default(replace(enqueue, ttl=None))
        if wanted := job_options(options):
            self._apply_job_options(wanted)
        if (connection := options.get("connection")) is not None:
            self.destination = self._writer_on(connection)

    def _apply_job_options(self, wanted: JobOptions) -> None:
        self.job_options = wanted
        if wanted.track:
            self.publisher.require_state("track=True")
        if wanted.debounce_key is not None:
            self.publisher.require_state("debounce_key")
            # A digest, since the key may come from a field that is encrypted in the payload.
            self._meta = with_extensions(self._meta, debounce=digest(wanted.debounce_key)[:32])

    def _writer_on(self, connection: object) -> Destination:
        publisher = self.publisher
        if (transaction := current_transaction.get()) and transaction.applies_to(publisher):
            raise ConfigurationError(
                "a message cannot belong both to app.transaction() and to the transaction of "
                "connection=; publish it outside the block, or leave out connection="
            )
        return publisher.writer_on(publisher, connection)
