"""`Router`: handlers that are declared with no app in sight, for `app.include`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast
from weakref import WeakSet

from babelqueue.core.routes import HandlerOptions, Routes, check_urn
from babelqueue.core.signatures import Handler
from babelqueue.exceptions import ConfigurationError
from babelqueue.jobs.job import AnyJob, Job, JobDecorator, Target
from babelqueue.jobs.schedules.options import ScheduleOptions

if TYPE_CHECKING:
    from babelqueue.jobs.schedules.declaration import Schedule

H = TypeVar("H", bound=Handler)


class Registry(ABC):
    """What an app and a router have in common."""

    @abstractmethod
    def register(self, urn: str, fn: Handler, **options: Unpack[HandlerOptions]) -> None: ...

    @abstractmethod
    def add_job(self, job: AnyJob) -> None: ...

    @abstractmethod
    def add_schedule(self, schedule: "Schedule") -> None: ...

    def handler(self, urn: str, **options: Unpack[HandlerOptions]) -> Callable[[H], H]:
        """Decorate the function that handles `urn`."""
        check_urn(urn)

        def decorate(function: H) -> H:
            self.register(urn, function, **options)
            return function

        return decorate

    def job(self, urn: str, **options: Unpack[HandlerOptions]) -> JobDecorator:
        """As `handler`, but the function becomes a `Job`, which has `enqueue`."""
        urn = check_urn(urn)

        def decorate(function: Handler) -> AnyJob:
            job: AnyJob = Job(urn, function_of(function), options)
            self.add_job(job)
            return job

        return cast(JobDecorator, decorate)

    def schedule(
        self, name: str, target: Target, data: Any = None, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Have workers publish `data` for a job or a URN, by `cron=` or `every=`."""
        from babelqueue.jobs.schedules.declaration import declare

        self.add_schedule(declare(name, target, data, options))

    def include(self, router: "Router") -> None:
        """Take all that the router has, and all that is added to it later."""
        if not isinstance(router, Router) or router is self:
            raise ConfigurationError(f"include takes another Router, not {type(router).__name__}")
        router.attach(self)


class Router(Registry):
    def __init__(self) -> None:
        self._routes = Routes({})
        """Only so that a mistake is reported where it is made."""
        self._schedules: dict[str, Schedule] = {}
        self._declarations: list[Callable[[Any], None]] = []
        self._parents: WeakSet[Registry] = WeakSet()

    def register(self, urn: str, fn: Handler, **options: Unpack[HandlerOptions]) -> None:
        self._routes.add(check_urn(urn), function_of(fn), options)
        self._declare(lambda parent: parent.register(urn, fn, **options))

    def add_job(self, job: AnyJob) -> None:
        self._routes.add(job.urn, job.function, job.options)
        self._declare(lambda parent: parent.add_job(job))

    def add_schedule(self, schedule: "Schedule") -> None:
        schedule.add_to(self._schedules)
        self._declare(lambda parent: parent.add_schedule(schedule))

    def attach(self, parent: Registry) -> None:
        if parent not in self._parents:
            for declaration in self._declarations:
                declaration(parent)
            self._parents.add(parent)

    def _declare(self, declaration: Callable[[Any], None]) -> None:
        for parent in self._parents:
            declaration(parent)
        self._declarations.append(declaration)


def function_of(handler: Handler) -> Handler:
    """So that decorators can be stacked, to give one function several URNs."""
    return handler.function if isinstance(handler, Job) else handler
