"""`app.on`: middleware that calls a function when something has happened to a message."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from copy import deepcopy
from typing import Any, Literal

from msgspec import Struct

from babelqueue.core.cleartext import logging_errors
from babelqueue.core.messages import Action, Duplicates, Outgoing, Settlement
from babelqueue.core.middleware import Draft, Encode, Middleware
from babelqueue.core.signatures import is_async
from babelqueue.core.validation import check_choice, check_headers
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import ConfigurationError

log = logging.getLogger("babelqueue.hooks")

_ACTIONS = {"succeeded": Action.ACK, "retried": Action.RETRY, "dead": Action.DEAD_LETTER}


class Event(Struct, frozen=True):
    """The id, URN and trace id are empty for poison."""

    name: str
    queue: str
    id: str
    urn: str
    trace_id: str
    attempts: int
    """Failures so far, this one included."""
    reason: str | None = None
    error: BaseException | None = None
    delay: float = 0.0


class NewMessage(Struct, frozen=True):
    """What a `publishing` hook gets. It may change `headers` and `meta` in place."""

    urn: str
    queue: str
    data: Any
    headers: dict[str, str]
    meta: dict[str, Any]
    """The extra members, without those that every envelope has."""

    def __repr__(self) -> str:
        return f"<NewMessage {self.urn!r} to {self.queue!r}>"


EventName = Literal["publishing", "published", "succeeded", "retried", "dead"]
Hook = Callable[[Any], object]
"""Takes an `Event`, or for "publishing" a `NewMessage`."""


def middleware_for(name: str, hook: Hook) -> Middleware:
    check_choice("the event", name, ("publishing", "published", *_ACTIONS))
    if not callable(hook) or is_async(hook):
        raise ConfigurationError("a hook must be a plain function, which takes the event")
    if name == "publishing":
        return DraftHook(hook)
    return (_PublishHook if name == "published" else _SettlementHook)(name, hook)


class DraftHook(Middleware):
    """If it raises, the publish fails, since the message would lack what the hook adds."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def publishing(self, draft: Draft, encode: Encode) -> list[Outgoing]:
        if isinstance(draft.meta, Mapping | None):  # Otherwise `encode` refuses it.
            self.apply(draft, draft.data)
        return encode(draft)

    def apply(self, draft: Draft, data: Any) -> None:
        """The hook is shown `data` as the payload. If it raises, the draft is unchanged."""
        # A deep copy, because the caller's `meta` is shared by a whole `publish_many`.
        meta = deepcopy(dict(draft.meta)) if draft.meta else {}
        message = NewMessage(draft.urn, draft.queue, data, dict(draft.headers), meta)
        self._hook(message)
        draft.headers, draft.meta = check_headers(message.headers), meta or None


class _Hook(Middleware):
    def __init__(self, name: str, hook: Hook) -> None:
        self._name = name
        self._hook = hook

    def _fire(
        self,
        queue: str,
        summary: Summary,
        delay: float,
        reason: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        about = summary.id, summary.urn, summary.trace_id, summary.attempts or 0
        with logging_errors(log, "a %r hook failed on message %r", self._name, summary.id):
            copy_context().run(self._hook, Event(self._name, queue, *about, reason, error, delay))


class _PublishHook(_Hook):
    may_block = True

    def published(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        for position, message in enumerate(() if error else messages):
            if position not in duplicates:
                self._fire(message.queue, message.summary, message.delay)


class _SettlementHook(_Hook):
    def __init__(self, name: str, hook: Hook) -> None:
        super().__init__(name, hook)
        self.actions = frozenset({_ACTIONS[name]})

    def settled(self, queue: str, settlements: Sequence[Settlement]) -> None:
        for each in settlements:
            is_dropped = each.action is Action.ACK and each.error is not None
            if each.action in self.actions and not is_dropped:
                self._fire(queue, each.summary(), each.delay, each.error, each.cause)
