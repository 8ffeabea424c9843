"""Which handler takes each URN, and how to call it."""

import inspect
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, get_args

from babelqueue.core.backoff import (
    DEFAULT_BACKOFF,
    Backoff,
    BackoffFunction,
    BackoffOptions,
    backoff_of,
)
from babelqueue.core.limits import Limit, check_limits
from babelqueue.core.signatures import (
    WRAPS_ADVICE,
    Handler,
    arguments_of,
    describe,
    innermost,
    is_async,
    name_of,
    payload_annotation,
)
from babelqueue.core.validation import check_choice, check_count, check_flag, check_queue_name
from babelqueue.envelope.text import BLANK, has_text
from babelqueue.exceptions import ConfigurationError, seconds

if TYPE_CHECKING:
    from babelqueue.core.payloads import Decoder

Errors = tuple[type[BaseException], ...]
Guarantee = Literal["at-least-once", "at-most-once"]


class HandlerOptions(BackoffOptions, total=False):
    max_attempts: int | None
    permanent: Errors
    """Errors that are never retried."""
    delivery: Guarantee
    timeout: float | timedelta | None
    queue: str | None
    """Where this app publishes the URN, unless told otherwise. Its workers consume there too."""
    track: bool
    """Whether to keep each message's status and result in the state store."""
    limits: Sequence[Limit]
    replace: bool
    """Whether it is meant to take the place of the URN's present handler."""


class Route:
    """A handler with its options, inspected once."""

    is_tracked = False
    limits: Sequence[Limit] = ()

    def __init__(
        self,
        handler: Handler,
        max_attempts: int | None = None,
        permanent: Errors = (),
        delivery: Guarantee = "at-least-once",
        timeout: float | timedelta | None = None,
        backoff: Backoff | BackoffFunction = DEFAULT_BACKOFF,
    ) -> None:
        self.handler = handler
        arguments = arguments_of(handler)
        self._positional, self._by_name = arguments.positional, arguments.by_name
        self.wants_envelope = self._positional == 3 or "envelope" in self._by_name
        self.decoder = _decoder_of(handler)
        self.is_async = is_async(handler)
        """Whether it and its middleware run on an event loop."""
        self.may_block = not self.is_async
        self.wraps_async = is_async(inspect.unwrap(handler))
        """True also for a plain decorator around an `async def`, which may run its own loop."""
        # By identity, since `functools.wraps` copies the attribute to the user's decorators.
        is_ours = getattr(handler, "babelqueue_wrapper", None) is handler
        self.innermost: Route = vars(handler)["babelqueue_route"].innermost if is_ours else self
        """The route inside any of our wrappers, such as `idempotency.wrap`."""
        self.at_most_once = is_at_most_once(delivery)
        self.max_attempts = (
            None if max_attempts is None else check_count("max_attempts", max_attempts)
        )
        self.backoff = backoff
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        if self.timeout == 0:
            raise ConfigurationError("timeout must be above 0; leave it out for no limit")
        self.permanent = permanent
        try:
            isinstance(None, permanent)
        except TypeError:
            raise ConfigurationError("permanent must be a tuple of exception classes") from None

    def invoke(self, payload: Any, meta: Any, envelope: Any) -> Any:
        if self._by_name:
            named = {name: meta if name == "meta" else envelope for name in self._by_name}
            return self.handler(*(payload, meta, envelope)[: self._positional], **named)
        if self._positional < 3:
            return self.handler(payload) if self._positional == 1 else self.handler(payload, meta)
        try:
            return self.handler(payload, meta, envelope)
        except TypeError as error:
            if str(error).endswith(("but 3 were given", "but 4 were given")):
                name = name_of(self.handler)
                error.args = (f"{error} ({name} gets (data, meta, envelope); {WRAPS_ADVICE})",)
            raise


class UnknownUrnRoute(Route):
    """Stands in for a handler that the app lacks, so that its message fails like any other."""


class ReceiveRoute(Route):
    """Stands in for the block of `with app.receive()`."""


class Routes(dict[str, Route]):
    """An app's routes, by URN."""

    def __init__(self, backoff_options: BackoffOptions) -> None:
        self._backoff_options = backoff_options
        self.backoff = backoff_of(backoff_options, {})
        """The app's own."""
        self.catch_all: Route | None = None
        """If set, it takes every URN that has no route."""
        self.queues: dict[str, str] = {}
        """By URN, for the handlers that name a queue."""
        self._runs_on_loop = False

    def add(self, urn: str, handler: Handler, options: HandlerOptions) -> None:
        known = HandlerOptions.__optional_keys__
        if unknown := options.keys() - known:
            raise ConfigurationError(
                f"a handler has no option {min(unknown)!r}; "
                f"its options are {', '.join(sorted(known))}"
            )
        present = self.get(urn)
        if present and present.handler != handler and not options.get("replace"):
            raise ConfigurationError(
                f"{urn!r} is handled by {describe(present.handler)}, so {describe(handler)} cannot "
                "handle it too; pass replace=True if it is meant to take its place"
            )
        route = Route(
            handler,
            options.get("max_attempts"),
            options.get("permanent", ()),
            options.get("delivery", "at-least-once"),
            options.get("timeout"),
            backoff_of(options, self._backoff_options),
        )
        route.is_async |= self._runs_on_loop
        route.is_tracked = check_flag("track", options.get("track", False))
        others = [each for name, other in self.items() if name != urn for each in other.limits]
        route.limits = check_limits(options.get("limits", ()), urn, others)
        if (queue := options.get("queue")) is not None:
            self.queues[urn] = check_queue_name(queue)
        else:
            self.queues.pop(urn, None)
        self[urn] = route

    def run_on_loop(self) -> None:
        """Async middleware needs an event loop, even around a handler that runs in a thread."""
        self._runs_on_loop = True
        for route in self.values():
            route.is_async = True


def check_urn(urn: str) -> str:
    if not has_text(urn):
        raise ConfigurationError(
            "a handler needs a URN, as in @app.handler('urn:shop:orders:paid')"
        )
    return urn.strip(BLANK)


def is_at_most_once(delivery: Guarantee) -> bool:
    check_choice("delivery", delivery, get_args(Guarantee))
    return delivery == "at-most-once"


def _decoder_of(handler: Handler) -> "Decoder | None":
    annotation = payload_annotation(handler)
    if annotation in (Any, object, dict):
        return None
    from babelqueue.core.payloads import decoder_for

    return decoder_for(innermost(handler), annotation, name_of(handler))
