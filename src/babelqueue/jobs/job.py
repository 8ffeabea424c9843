"""`Job`: a handler that can also enqueue its own messages, with their types checked."""

import functools
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

from babelqueue.core.routes import HandlerOptions
from babelqueue.core.signatures import Handler, name_of
from babelqueue.core.validation import check_id
from babelqueue.exceptions import ConfigurationError
from babelqueue.publishing.options import PublishOptions

if TYPE_CHECKING:
    from babelqueue.jobs.tracking.handle import JobHandle

Payload = TypeVar("Payload")
Rest = ParamSpec("Rest")
Returned = TypeVar("Returned")
Result = TypeVar("Result")


class App(Protocol):
    """What a job needs of its app."""

    def publish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str: ...
    def publish_many(
        self, urn: str, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> list[str]: ...
    async def apublish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str: ...
    async def apublish_many(
        self, urn: str, payloads: Any, **options: Unpack[PublishOptions]
    ) -> list[str]: ...
    def handles_for(
        self, urn: str, options: PublishOptions | None
    ) -> "Callable[[str], JobHandle[Any]]": ...


class Job(Generic[Payload, Rest, Returned, Result]):
    """Calling it calls the function. `Returned` is what that gives, and `Result` what is stored."""

    def __init__(self, urn: str, function: Handler, options: HandlerOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self.urn = urn
        self.function = function
        self.options = options
        self.app: Callable[[], App] = self._no_app
        """Set when an app takes the job."""

    def __call__(self, data: Payload, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Returned:
        returned: Returned = self.function(data, *args, **kwargs)
        return returned

    def enqueue(self, data: Payload, **options: Unpack[PublishOptions]) -> "JobHandle[Result]":
        app = self.app()
        return app.handles_for(self.urn, options)(app.publish(self.urn, data, **options))

    def enqueue_many(
        self, payloads: Iterable[Payload], **options: Unpack[PublishOptions]
    ) -> "list[JobHandle[Result]]":
        app = self.app()
        handle = app.handles_for(self.urn, options)
        return [*map(handle, app.publish_many(self.urn, payloads, **options))]

    async def aenqueue(
        self, data: Payload, **options: Unpack[PublishOptions]
    ) -> "JobHandle[Result]":
        app = self.app()
        return app.handles_for(self.urn, options)(await app.apublish(self.urn, data, **options))

    async def aenqueue_many(
        self,
        payloads: Iterable[Payload] | AsyncIterable[Payload],
        **options: Unpack[PublishOptions],
    ) -> "list[JobHandle[Result]]":
        app = self.app()
        handle = app.handles_for(self.urn, options)
        return [*map(handle, await app.apublish_many(self.urn, payloads, **options))]

    def handle(self, message_id: str) -> "JobHandle[Result]":
        """As `app.job_handle`, with the result's type. Another job's id is unknown to it."""
        return self.app().handles_for(self.urn, None)(check_id("a job's id", message_id))

    def __repr__(self) -> str:
        return f"<Job {self.urn!r}>"

    def _no_app(self) -> App:
        raise ConfigurationError(
            f"job {name_of(self.function)} belongs to no app yet; call app.include(router) first"
        )


class JobDecorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap,unused-ignore]
        self, function: Callable[Concatenate[Payload, Rest], Coroutine[Any, Any, Result]], /
    ) -> Job[Payload, Rest, Coroutine[Any, Any, Result], Result]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Payload, Rest], Result], /
    ) -> Job[Payload, Rest, Result, Result]: ...


AnyJob = Job[Any, ..., Any, Any]
Target = AnyJob | str
"""A job object or a URN."""


def urn_of(target: Target) -> str:
    return target.urn if isinstance(target, Job) else target
