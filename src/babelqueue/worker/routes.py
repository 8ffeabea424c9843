"""A registered handler, inspected once, and one call of it."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, get_args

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
from babelqueue.worker.backoff import DEFAULT_BACKOFF, Backoff, BackoffFunction, BackoffOptions
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.settings import check_choice, check_count
from babelqueue.worker.signatures import (
    WRAPS_ADVICE,
    arguments_of,
    innermost,
    name_of,
    payload_annotation,
)
from babelqueue.worker.signatures import Handler as Handler
from babelqueue.worker.signatures import is_async as is_async
from babelqueue.worker.signatures import is_unfinished as is_unfinished

if TYPE_CHECKING:
    from babelqueue.worker.payloads import Decoder, Plaintexts

Errors = tuple[type[BaseException], ...]
Guarantee = Literal["at-least-once", "at-most-once"]


class Postpone(Retry):
    """The handler cannot run yet. It uses no attempt."""


class HandlerOptions(BackoffOptions, total=False):
    replace: bool
    """Whether it is meant to take the place of the URN's present handler."""
    max_attempts: int | None
    permanent: Errors
    """Errors that are never retried."""
    delivery: Guarantee
    timeout: float | timedelta | None


class Route:
    __slots__ = (
        "arity",
        "at_most_once",
        "backoff",
        "by_name",
        "decoder",
        "handler",
        "inner",
        "is_async",
        "max_attempts",
        "open_payload",
        "permanent",
        "registered",
        "timeout",
        "wants_envelope",
    )

    def __init__(
        self,
        handler: Handler,
        max_attempts: int | None = None,
        permanent: Errors = (),
        delivery: Guarantee = "at-least-once",
        timeout: float | timedelta | None = None,
        backoff: Backoff | BackoffFunction = DEFAULT_BACKOFF,
    ) -> None:
        self.handler = self.registered = handler
        arguments = arguments_of(handler)
        self.arity, self.by_name = arguments.positional, arguments.by_name
        self.wants_envelope = self.arity == 3 or "envelope" in self.by_name
        self.backoff = backoff
        self.decoder = _decoder_of(handler)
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
        if self.by_name:
            named = {name: meta if name == "meta" else envelope for name in self.by_name}
            return self.handler(*(data, meta, envelope)[: self.arity], **named)
        if self.arity < 3:
            return self.handler(data) if self.arity == 1 else self.handler(data, meta)
        try:
            return self.handler(data, meta, envelope)
        except TypeError as error:
            if str(error).endswith(("but 3 were given", "but 4 were given")):
                name = name_of(self.handler)
                error.args = (f"{error} ({name} gets (data, meta, envelope); {WRAPS_ADVICE})",)
            raise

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

    def __init__(self, route: Route) -> None:
        super().__init__({"*": route})

    def get(self, urn: str, default: object = None) -> Route:
        return self["*"]


class Call(Struct, gc=False):
    route: Route
    envelope: Envelope
    delivery: Delivery
    holdings: Holdings | None = None
    is_settled: bool = False
    plaintexts: "Plaintexts | None" = None
    encrypt: Callable[[bytes], str] | None = None
    """Set in an app that encrypts fields, for what is stored on the handler's behalf."""

    def start(self) -> Any:
        route, envelope = self.route, self.envelope
        return route.call(
            envelope.data, envelope.meta, route.wants_envelope and envelope.as_dict(), True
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


def is_at_most_once(delivery: Guarantee) -> bool:
    check_choice("delivery", delivery, get_args(Guarantee))
    return delivery == "at-most-once"


def _decoder_of(handler: Handler) -> "Decoder | None":
    annotation = payload_annotation(handler)
    if annotation in (Any, object, dict):
        return None
    from babelqueue.worker.payloads import decoder_for

    return decoder_for(innermost(handler), annotation, name_of(handler))
