"""The message that is being handled, as everything that runs on its behalf sees it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from babelqueue.core.features import Traits
from babelqueue.core.messages import Delivery, Duplicates, Outgoing, Settlement
from babelqueue.core.routes import Route
from babelqueue.envelope.reading import Envelope
from babelqueue.exceptions import LeaseLostError, Snooze

if TYPE_CHECKING:
    from concurrent.futures import Future

MIN_RELEASE_DELAY = 1.0
"""Without a delay, a worker would spin on the messages that it gives back."""


class Postpone(Snooze):
    """The handler cannot run yet. With no reason, the wait is routine and is not logged."""

    def __init__(
        self,
        reason: str = "",
        delay: float = MIN_RELEASE_DELAY,
        resumed: "Future[None] | None" = None,
    ) -> None:
        super().__init__(delay, reason)
        self.resumed = resumed
        """See `Settlement.resumed`."""


class Skip(Exception):
    """The message is not to run, or not to run again, so it is acknowledged."""


class Broker(Protocol):
    traits: Traits


class Source(Protocol):
    """The session that holds a message."""

    @property
    def queue(self) -> str: ...
    @property
    def transport(self) -> Broker: ...
    def holds(self, delivery: Delivery) -> bool: ...
    def is_surely_leased(self, delivery: Delivery) -> bool: ...
    def settle_now(self, settlement: Settlement) -> None: ...
    def ack_and_send(self, delivery: Delivery, messages: Sequence[Outgoing]) -> Duplicates: ...


class Scope(Struct):
    """What the calls on one queue share during a run of a worker."""

    app: Any = None
    resources: Any = None
    """What the app's lifespan yielded."""
    skips_waits: bool = False
    """Set by `testing.drain`, under which limits do not apply."""
    upcoming: Callable[[Delivery], Sequence[Delivery]] | None = None
    """The deliveries that will start after this one. None outside a worker."""
    settling: dict[object, Callable[[Sequence[Settlement]], Sequence[Settlement]]] = {}
    """As `Middleware.settling`, for what wraps a handler and so cannot be middleware."""


class Call(Struct, gc=False):
    """One run of a handler."""

    route: Route
    envelope: Envelope
    delivery: Delivery
    session: Source
    scope: Scope
    is_settled: bool = False
    plaintexts: Mapping[str, bytes] | None = None
    """In an app that encrypts, the JSON that each encrypted field stands for."""
    encrypt: Callable[[bytes], str] | None = None
    """In such an app, for what is stored on the handler's behalf."""
    around_awaitable: Callable[[Awaitable[Any]], Awaitable[Any]] | None = None
    """Set by middleware, to wrap the awaitable that a plain handler returns."""

    def start(self, data: Any) -> Any:
        route, envelope = self.route, self.envelope
        if route.decoder:
            data = self.decode(route, data, is_intact=data is envelope.data)
        return route.invoke(data, envelope.meta, route.wants_envelope and envelope.as_dict())

    def decode(self, route: Route, data: Any, is_intact: bool = False) -> Any:
        """`data` as the type of the route's handler. `is_intact` means unchanged since decoding."""
        if not route.decoder:
            return data
        return route.decoder.decode(data, self.delivery.body, is_intact, self.plaintexts or {})

    def settle_now(self, settlement: Settlement) -> None:
        """Settle it before the handler ends. Returns once the broker has confirmed that."""
        if self.is_settled:
            raise LeaseLostError("the message was settled already")
        self.session.settle_now(settlement)
        self.is_settled = True


current_call: ContextVar[Call | None] = ContextVar("babelqueue_call", default=None)


def headers_from_context() -> dict[str, str]:
    """The transport headers of the message being handled; empty outside a handler."""
    call = current_call.get()
    return dict(call.delivery.headers) if call else {}
