"""Turns payloads into checked messages, and sends them."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from babelqueue.core.context import current_call
from babelqueue.core.features import MAX_MESSAGE_BYTES, Feature
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import NO_HEADERS, EnqueueOptions, Outgoing
from babelqueue.core.middleware import Chain, Draft
from babelqueue.core.validation import check_count, check_headers, check_queue_name
from babelqueue.envelope import writing
from babelqueue.envelope.rules import SCHEMA_VERSION, SOURCE_LANG
from babelqueue.envelope.summary import Summary
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import ConfigurationError, UnsupportedError, seconds
from babelqueue.publishing.options import PublishOptions, enqueue_options, key_bytes, refuse_unknown
from babelqueue.publishing.transaction import current_transaction
from babelqueue.transports.base import Transport

if TYPE_CHECKING:
    from babelqueue.publishing.courier import Courier

Subscribers = Mapping[str, Sequence[str]]

_publishers: "WeakValueDictionary[int, Publisher]" = WeakValueDictionary()


def publisher_of(transport: Transport) -> "Publisher | None":
    """That of the first app which was made on `transport`, while it lives."""
    return _publishers.get(id(transport))


class Publisher:
    """One app's way out."""

    def __init__(
        self,
        transport: Transport,
        queue: str,
        middlewares: Chain,
        subscribers: Subscribers,
        max_pending: int | None,
    ) -> None:
        self.transport = transport
        self.queue = queue
        self.max_pending = None if max_pending is None else check_count("max_pending", max_pending)
        self.middlewares = middlewares
        self.room = max(transport.traits.max_message_bytes, MAX_MESSAGE_BYTES)
        """Up to here a message is encoded, so that its transport can say by how much it is over."""
        if max_pending and Feature.BACKPRESSURE not in transport.traits.features:
            raise UnsupportedError(
                f"max_pending needs the embedded queue, not {transport.traits.name}"
            )
        self.fan_out: dict[str, dict[str, str]] = {}
        """For a queue with subscribers, each one's name and own queue."""
        for topic, names in subscribers.items():
            if isinstance(names, str) or not names:
                raise ConfigurationError(f"the subscribers of {topic!r} must be a list of names")
            self.fan_out[topic] = {
                name: transport.subscriber_queue(topic, check_queue_name(name)) for name in names
            }
        self._courier: Courier | None = None
        reset_after_fork(self._forget_courier)
        _publishers.setdefault(id(transport), self)

    def send(self, messages: Sequence[Outgoing]) -> None:
        """Now, or with the open transaction."""
        transaction = current_transaction.get()
        if transaction is not None and transaction.keep(self, messages):
            return
        for defer in self.middlewares.defer:
            if defer(messages):
                return
        try:
            self.transport.send(messages)
        except BaseException as error:
            self.announce(messages, error)
            raise
        self.announce(messages)

    async def send_async(self, messages: Sequence[Outgoing]) -> None:
        transaction = current_transaction.get()
        if transaction is not None and transaction.decides_for(self):
            from babelqueue.core.threads import in_thread, short_calls

            # It may ask the file about a dedupe_key.
            await in_thread(short_calls, self.send, messages)
            return
        if not self._courier:
            from babelqueue.publishing.courier import Courier  # asyncio is slow to import

            self._courier = Courier(self)
        await self._courier.send(messages)

    def announce(self, messages: Sequence[Outgoing], error: BaseException | None = None) -> None:
        """Tell the middleware how a send ended."""
        for published in self.middlewares.published:
            published(messages, error)

    def _forget_courier(self) -> None:
        self._courier = None


class Publication:
    """One call of `publish` or `publish_many`, with its options checked once."""

    options: EnqueueOptions | None = None
    _trace_id: str | None = None
    _meta: Mapping[str, Any] | None = None
    _delay = 0.0
    _key: bytes | None = None
    _headers = NO_HEADERS

    def __init__(self, publisher: Publisher, urn: str, queue: str, options: PublishOptions) -> None:
        self.publisher = publisher
        self._urn = urn
        self._queue = queue
        if options or publisher.max_pending:
            self._adopt(options)
        if not self._trace_id and (call := current_call.get()):
            self._trace_id = well_formed(call.envelope.trace_id)

    def messages(self, data: Any) -> list[Outgoing]:
        """One message, or a copy for each subscriber."""
        draft = Draft(self._urn, data, self._queue, self._trace_id, self._meta, self._headers)
        middlewares = self.publisher.middlewares
        return (
            middlewares.encode(draft, self._encode)
            if middlewares.publishing
            else self._encode(draft)
        )

    def _encode(self, draft: Draft) -> list[Outgoing]:
        envelope = writing.make(
            draft.urn, draft.data, draft.queue, draft.trace_id, draft.meta, time.time()
        )
        meta = envelope["meta"]
        if self.options and self.options.own_id:
            meta["id"] = self.options.own_id
        if draft.queue not in self.publisher.fan_out:
            return [self._message(envelope, draft)]
        copies = []
        for name, queue in self.publisher.fan_out[draft.queue].items():
            envelope["meta"] = envelope["meta"] | {"queue": queue, "subscriber": name}
            copies.append(self._message(envelope, draft))
        return copies

    def _message(self, envelope: dict[str, Any], draft: Draft) -> Outgoing:
        urn, trace_id, meta = envelope["job"], envelope["trace_id"], envelope["meta"]
        body = writing.serialise(envelope, self.publisher.room, not draft.meta)
        summary = Summary(
            urn, trace_id, meta["id"], SOURCE_LANG, SCHEMA_VERSION, meta["created_at"], 0
        )
        message = Outgoing(
            meta["queue"], body, summary, draft.headers, self._key, self._delay, self.options
        )
        self.publisher.transport.check(message)
        return message

    def _adopt(self, options: PublishOptions) -> None:
        refuse_unknown(options)
        queue, delay = options.get("queue"), options.get("delay")
        key, headers = options.get("key"), options.get("headers")
        self._queue = self._queue if queue is None else check_queue_name(queue)
        self._trace_id = options.get("trace_id")
        self._meta = options.get("meta")
        self._delay = 0.0 if delay is None else seconds("delay", delay)
        self._key = None if key is None else key_bytes(key)
        self._headers = NO_HEADERS if headers is None else check_headers(headers)
        self.options = enqueue_options(options, self.publisher.max_pending)
