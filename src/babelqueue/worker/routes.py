"""A registered handler, inspected once, and one call of it."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

from msgspec import Struct

from babelqueue.envelope.reading import Envelope
from babelqueue.exceptions import (
    BabelQueueError,
    ConfigurationError,
    LeaseLostError,
    Retry,
    seconds,
)
from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.settings import check_choice, check_count

if TYPE_CHECKING:
    from babelqueue.worker.payloads import Decoder, Plaintexts

Handler = Callable[..., Any]
Errors = tuple[type[BaseException], ...]
Guarantee = Literal["at-least-once", "at-most-once"]


class Postpone(Retry):
    """The handler cannot run yet. It uses no attempt."""


class HandlerOptions(TypedDict, total=False):
    max_attempts: int | None
    permanent: Errors
    """Errors that are never retried."""
    delivery: Guarantee
    timeout: float | timedelta | None


class Route:
    __slots__ = (
        "arity",
        "at_most_once",
        "decoder",
        "handler",
        "inner",
        "is_async",
        "max_attempts",
        "open_payload",
        "permanent",
        "timeout",
    )

    def __init__(
        self,
        handler: Handler,
        max_attempts: int | None = None,
        permanent: Errors = (),
        delivery: Guarantee = "at-least-once",
        timeout: float | timedelta | None = None,
    ) -> None:
        self.handler = handler
        self.arity = arity_of(handler)
        self.decoder = _decoder_of(handler, self.arity)
        self.is_async = is_async(handler)
        # By identity, since `functools.wraps` copies the attribute to the user's decorators.
        is_ours = getattr(handler, "babelqueue_wrapper", None) is handler
        self.inner: Route | None = vars(handler)["babelqueue_route"] if is_ours else None
        """If the handler is one of our wrappers, the route inside it."""
        self.open_payload: Callable[[dict[str, Any], Call], dict[str, Any]] | None = None
        self.at_most_once = is_at_most_once(delivery)
        self.max_attempts = (
            None if max_attempts is None else check_count("max_attempts", max_attempts)
        )
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        if self.timeout == 0:
            raise ConfigurationError("timeout must be above 0; leave it out for no limit")
        self.permanent = permanent
        try:
            isinstance(None, permanent)
        except TypeError:
            raise ConfigurationError("permanent must be a tuple of exception classes") from None

    def call(self, data: Any, meta: Any, envelope: Any, is_intact: bool = False) -> Any:
        """`is_intact` says that no wrapper has had the chance to change `data`."""
        if self.decoder and isinstance(data, dict):
            call = current_call.get()
            body, plaintexts = (call.delivery.body, call.plaintexts) if call else (b"", None)
            data = self.decoder.decode(data, body, is_intact, plaintexts or {})
        if self.arity == 2:
            return self.handler(data, meta)
        return self.handler(data) if self.arity == 1 else self.handler(data, meta, envelope)

    def try_payload(self, call: "Call") -> None:
        """Raise what the app's schemas or the handler's type would, without running the handler."""
        data, route = call.envelope.data, self
        if self.open_payload:
            data = self.open_payload(data, call)
        while route.inner:
            route = route.inner
        if route.decoder:
            route.decoder.decode(data, call.delivery.body, False, call.plaintexts or {})


class EveryUrn(dict[str, Route]):
    """Routes that send any URN to one handler. The start-up log lists them as "*"."""

    def __init__(self, handler: Handler) -> None:
        super().__init__({"*": Route(handler)})

    def get(self, urn: str, default: object = None) -> Route:
        return self["*"]


class Call(Struct, gc=False):
    route: Route
    envelope: Envelope
    delivery: Delivery
    holdings: Holdings | None = None
    is_settled: bool = False
    plaintexts: "Plaintexts | None" = None

    def start(self) -> Any:
        route, envelope = self.route, self.envelope
        return route.call(
            envelope.data, envelope.meta, route.arity == 3 and envelope.as_dict(), True
        )

    def acknowledge_first(self) -> None:
        try:
            self.settle_now(Settlement(Action.ACK, self.delivery))
        except BabelQueueError as error:
            raise Postpone(f"it could not be acknowledged first: {error}") from None

    def settle_now(self, settlement: Settlement) -> None:
        """Before the handler ends. Returns once the broker has confirmed it."""
        if self.is_settled or not self.holdings:
            raise LeaseLostError("the message was settled already")
        self.holdings.settle_now(settlement)
        self.is_settled = True


current_call: ContextVar[Call | None] = ContextVar("babelqueue_call", default=None)


def headers_from_context() -> dict[str, str]:
    """The transport headers of the message being handled; empty outside a handler."""
    call = current_call.get()
    return dict(call.delivery.headers) if call else {}


def is_unfinished(result: object) -> bool:
    """Whether a handler's result must still be awaited."""
    if inspect.isawaitable(result):
        return True
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise ConfigurationError("the handler returned a generator, whose code has not run")
    return False


def is_at_most_once(delivery: Guarantee) -> bool:
    check_choice("delivery", delivery, get_args(Guarantee))
    return delivery == "at-most-once"


def is_async(handler: Handler) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def arity_of(handler: Handler) -> int:
    """How many of (data, meta, envelope) the handler takes."""
    if not callable(handler):
        raise ConfigurationError(f"a handler must be callable, not {type(handler).__name__}")
    name = _name_of(handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise ConfigurationError(f"handler {name} has a `yield`, so calling it would run nothing")
    outer = _signature(handler, follow_wrapped=False)
    # A decorator's (*args) says nothing, so there the function inside it decides.
    passes_on = any(p.kind is p.VAR_POSITIONAL for p in outer.parameters.values())
    signature = _signature(handler, follow_wrapped=True) if passes_on else outer
    for arity in (3, 2, 1):
        if _takes(signature, arity):
            return arity
    raise ConfigurationError(
        f"handler {name} must take (data), (data, meta) or (data, meta, envelope)"
    )


def _decoder_of(handler: Handler, arity: int) -> "Decoder | None":
    signature = _signature(handler, follow_wrapped=True)
    if not any(_takes(signature, count) for count in range(1, arity + 1)):
        # Its decorator adds arguments, so the first one inside need not be the payload.
        signature = _signature(handler, follow_wrapped=False)
    payload = next(iter(signature.parameters.values()))
    if payload.annotation in (payload.empty, Any, object, dict):
        return None
    from babelqueue.worker.payloads import decoder_for

    return decoder_for(handler, payload.annotation, _name_of(handler))


def _signature(handler: Handler, follow_wrapped: bool) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # By default it would evaluate every annotation, though only the payload's matters.
        return inspect.signature(
            handler, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(handler, follow_wrapped=follow_wrapped)


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _name_of(handler: Handler) -> str:
    return getattr(handler, "__qualname__", type(handler).__name__)
