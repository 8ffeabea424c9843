"""The one way to extend an app: around a publish, around a handler, and after a settlement."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from msgspec import Struct

from babelqueue.core.cleartext import logging_errors
from babelqueue.core.context import Call
from babelqueue.core.messages import Action, Duplicates, Outgoing, Settlement
from babelqueue.core.steps import Steps
from babelqueue.exceptions import unconfirmed

log = logging.getLogger("babelqueue.worker")

Proceed = Callable[[dict[str, Any]], Steps]
Handling = Callable[[Call, dict[str, Any], Proceed], Steps]


class Draft(Struct, gc=False):
    """A payload that is about to be encoded. Middleware may replace any field."""

    urn: str
    data: Any
    queue: str
    trace_id: str | None
    meta: Mapping[str, Any] | None
    headers: Mapping[str, str]


Encode = Callable[[Draft], list[Outgoing]]
CatchUp = Callable[[], object] | None
"""Waits until what was due at a run's start is published. A finite run calls it first."""


class Middleware:
    """Override only what you need. The app never calls the other methods, so they cost nothing."""

    depth: float = 0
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

    def confirmed(self, messages: Sequence[Outgoing]) -> None:
        """Once the broker has these new messages, before `publish` returns. It may block.

        Unlike `published`, it never hears of messages in a transaction that is still open.
        """

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        """Around a handler, or the block of `receive`."""
        return (yield from proceed(data))

    def in_thread(self) -> AbstractContextManager[object]:
        """Entered in the thread that is lent to a plain handler whose middleware is async."""
        return nullcontext()

    def concluded(self, queue: str, settlement: Settlement, call: Call | None) -> None:
        """As soon as a delivery's fate is decided. It must not block.

        `call` is None if no handler could be given the message.
        """

    def settling(self, settlements: Sequence[Settlement]) -> Sequence[Settlement]:
        """Before the broker gets them. Returns those that must wait; it is asked again later.

        It may block for a moment, while no lease is renewed.
        """
        return ()

    def settled(self, queue: str, settlements: Sequence[Settlement]) -> None:
        """After the broker has taken them. It may block, and never runs on an event loop."""

    def running(self) -> AbstractContextManager[CatchUp]:
        """Entered for the length of each run of a worker."""
        return nullcontext()

    def stopped(self) -> None:
        """After a run of a worker or of `drain`, and when the app is closed. It may block."""


_METHODS = {name: each for name, each in vars(Middleware).items() if inspect.isfunction(each)}


class Chain:
    """An app's middleware. Each attribute lists the bound methods of that name, outermost first."""

    publishing: list[Callable[[Draft, Encode], list[Outgoing]]]
    defer: list[Callable[[Sequence[Outgoing]], Duplicates | None]]
    published: list[Callable[[Sequence[Outgoing], Duplicates, BaseException | None], None]]
    confirmed: list[Callable[[Sequence[Outgoing]], None]]
    handling: list[Handling]
    in_thread: list[Callable[[], AbstractContextManager[object]]]
    concluded: list[Callable[[str, Settlement, Call | None], None]]
    settling: list[Callable[[Sequence[Settlement]], Sequence[Settlement]]]
    settled: list[Callable[[str, Sequence[Settlement]], None]]
    running: list[Callable[[], AbstractContextManager[CatchUp]]]
    stopped: list[Callable[[], None]]

    def __init__(self) -> None:
        self.prepare_for: Callable[[Mapping[str, Any]], None] = lambda extensions: None
        """Adds the middleware that a received message's extensions need."""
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

    def steps(self, call: Call, data: dict[str, Any], innermost: Proceed) -> Steps:
        for handling in reversed(self.handling):
            innermost = partial(handling, call, proceed=innermost)  # type: ignore[call-arg]
        return innermost(data)

    def confirm(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        """Tell `confirmed` of those messages of a send that are new in the broker."""
        missing = unconfirmed(error, len(messages)) if error else ()
        if left_out := {*duplicates, *missing}:
            messages = [each for at, each in enumerate(messages) if at not in left_out]
        for confirmed in self.confirmed:
            confirmed(messages)

    def not_ready(self, settlements: Sequence[Settlement]) -> list[Settlement]:
        return [each for settling in self.settling for each in settling(settlements)]

    def stop(self) -> None:
        for stopped in self.stopped:
            stopped()

    def announce(self, queue: str, settlements: Sequence[Settlement]) -> None:
        for settled in self.settled:
            with logging_errors(log, "middleware failed after a settlement on %r", queue):
                settled(queue, settlements)

    def _set(self, members: list[Middleware]) -> None:
        self.members = sorted(members, key=lambda each: each.depth)
        for name, default in _METHODS.items():
            methods = [getattr(each, name) for each in self.members]
            setattr(self, name, [method for method in methods if method.__func__ is not default])
        listeners = [each for each in members if each.settled in self.settled]
        self.actions = tuple({action for each in listeners for action in each.actions})
