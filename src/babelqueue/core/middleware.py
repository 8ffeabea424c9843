"""The one way to extend an app: around a publish, around a handler, and after a settlement."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec import Struct

from babelqueue.core.cleartext import logging_errors
from babelqueue.core.context import Call
from babelqueue.core.messages import Action, Duplicates, Outgoing, Settlement
from babelqueue.core.steps import Steps

log = logging.getLogger("babelqueue.worker")

Proceed = Callable[[dict[str, Any]], Steps]


class Draft(Struct, gc=False):
    """A payload that is about to be encoded. Middleware may replace any field."""

    urn: str
    data: Any
    queue: str
    trace_id: str | None
    meta: Mapping[str, Any] | None
    headers: Mapping[str, str]


Encode = Callable[[Draft], list[Outgoing]]


class Middleware:
    """Override only what you need. The app never calls the other methods, so they cost nothing."""

    depth = 0
    """Middleware with a lower depth goes around that with a higher one, and hears events first."""
    actions: frozenset[Action] = frozenset(Action)
    """The settlements that `settled` needs. It may be given others too."""
    may_block = False
    """Whether `published` may block, so that it needs a thread of its own after an `apublish`."""

    def publishing(self, draft: Draft, encode: Encode) -> list[Outgoing]:
        """Around the encoding of one payload, which gives a message for each subscriber."""
        return encode(draft)

    def defer(self, messages: Sequence[Outgoing]) -> Duplicates | None:
        """To take these messages over and send them later or never, return their duplicates."""
        return None

    def published(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        """After a send, whether or not the broker confirmed it."""

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        """Around a handler, or the block of `receive`."""
        return (yield from proceed(data))

    def settled(self, queue: str, settlements: Sequence[Settlement]) -> None:
        """After the broker has taken them. It may block, and never runs on an event loop."""

    def running(self) -> AbstractContextManager[object]:
        """Entered for the length of each run of a worker."""
        return nullcontext()


class Chain:
    """An app's middleware. Each attribute lists the bound methods of that name, outermost first."""

    publishing: list[Callable[[Draft, Encode], list[Outgoing]]]
    defer: list[Callable[[Sequence[Outgoing]], Duplicates | None]]
    published: list[Callable[[Sequence[Outgoing], Duplicates, BaseException | None], None]]
    handling: list[Callable[[Call, dict[str, Any], Proceed], Steps]]
    settled: list[Callable[[str, Sequence[Settlement]], None]]
    running: list[Callable[[], AbstractContextManager[object]]]

    def __init__(self) -> None:
        self._set([])

    def add(self, middleware: Middleware) -> None:
        self._set([*self.members, middleware])

    def remove(self, middleware: Middleware) -> None:
        self._set([each for each in self.members if each is not middleware])

    def encode(self, draft: Draft, innermost: Encode, position: int = 0) -> list[Outgoing]:
        if position == len(self.publishing):
            return innermost(draft)
        return self.publishing[position](
            draft, lambda draft: self.encode(draft, innermost, position + 1)
        )

    def steps(
        self, call: Call, data: dict[str, Any], innermost: Proceed, position: int = 0
    ) -> Steps:
        if position == len(self.handling):
            return innermost(data)
        return self.handling[position](
            call, data, lambda data: self.steps(call, data, innermost, position + 1)
        )

    def announce(self, queue: str, settlements: Sequence[Settlement]) -> None:
        for settled in self.settled:
            with logging_errors(log, "middleware failed after a settlement on %r", queue):
                settled(queue, settlements)

    def _set(self, members: list[Middleware]) -> None:
        self.members = sorted(members, key=lambda each: each.depth)
        for name in ("publishing", "defer", "published", "handling", "settled", "running"):
            default = getattr(Middleware, name)
            methods = [getattr(each, name) for each in self.members]
            setattr(self, name, [method for method in methods if method.__func__ is not default])
        listeners = [each for each in members if each.settled in self.settled]
        self.actions = tuple({action for each in listeners for action in each.actions})
