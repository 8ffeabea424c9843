"""The class that `TASKS` names."""

import dataclasses
import inspect
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from babelqueue.app import BabelQueue
from babelqueue.core.features import Feature
from babelqueue.core.messages import Outgoing
from babelqueue.core.routes import HandlerOptions, Routes
from babelqueue.core.signatures import Handler
from babelqueue.django.project import DjangoQueue, for_every_app, get_app
from babelqueue.django.task_backend import known
from babelqueue.django.task_backend.framework import (
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
    task_backends,
)
from babelqueue.django.task_backend.lifecycle import TaskLifecycle
from babelqueue.django.task_backend.records import History, TaskCall, read_history
from babelqueue.django.task_backend.results import described, task_result
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import (
    BabelQueueError,
    ConfigurationError,
    JobCancelled,
    JobFailed,
    ResultUnavailable,
    UnsupportedError,
)

_OPTIONS = HandlerOptions.__optional_keys__ - {"queue", "track", "replace"}
_owners: dict[str, tuple[str, HandlerOptions]] = {}
"""By URN: the alias of the backend that registered the task, and the options that it gave."""


class BabelQueueBackend(BaseTaskBackend):
    """Each task is a handler of the project's app, tracked if the app has a state store."""

    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._handler_options = _handler_options(alias, self.options)
        known.backends[alias] = type(self)
        for_every_app(alias, partial(_consume, sorted(self.queues)))

    @property
    def supports_defer(self) -> bool:  # type: ignore[override]
        return get_app().transport.traits.max_delay > 0

    @property
    def supports_get_result(self) -> bool:  # type: ignore[override]
        return get_app().features.optional_state() is not None

    @property
    def supports_priority(self) -> bool:  # type: ignore[override]
        return Feature.PRIORITY in get_app().transport.traits.features

    @staticmethod
    def discover_tasks(alias: str) -> None:
        """Import each installed app's `tasks` module, so that workers know what it defines."""
        backend = task_backends[alias]
        assert isinstance(backend, BabelQueueBackend)
        for task in known.tasks_of_installed_apps():
            backend._add(task)

    def validate_task(self, task: "Task[..., Any]") -> None:
        """The framework calls this for each task as it is defined."""
        super().validate_task(task)
        self._add(task)

    def enqueue(
        self, task: "Task[Any, Any]", args: Any, kwargs: dict[str, Any]
    ) -> "TaskResult[Any, Any]":
        self.validate_task(task)
        call = TaskCall(args, kwargs, self.alias, task.priority, task.run_after)
        # Made first, because the framework checks and normalises the arguments here.
        result = task_result(task, "", TaskResultStatus.READY, History(call), timezone.now())
        call.args, call.kwargs = result.args, result.kwargs
        delay = max(task.run_after.timestamp() - time.time(), 0) if task.run_after else None
        try:
            message_id = get_app().publish(
                known.urn_of(task),
                msgspec.structs.asdict(call),
                queue=task.queue_name,
                delay=delay,
                priority=task.priority or None,
            )
        except UnsupportedError as error:
            raise InvalidTask(str(error)) from error
        return dataclasses.replace(result, id=message_id)

    def get_result(self, result_id: str) -> "TaskResult[..., Any]":
        app = get_app()
        try:
            store = app.features.require("get_result").store
        except ConfigurationError as error:
            raise NotImplementedError(str(error)) from None
        try:
            handle = app.job_handle(result_id)
        except ConfigurationError:
            raise TaskResultDoesNotExist(result_id) from None
        job = handle.status()
        if job.urn not in known.tasks or not (history := read_history(store, result_id)):
            raise TaskResultDoesNotExist(result_id)
        status = TaskResultStatus.RUNNING if job.state == "running" else TaskResultStatus.READY
        value = None
        if job.has_ended:
            try:
                status, value = TaskResultStatus.SUCCESSFUL, handle.result(timeout=0)
            except TimeoutError:  # It has just been redriven, or its record has expired.
                return self.get_result(result_id)
            except (JobFailed, JobCancelled, ResultUnavailable) as error:
                status = TaskResultStatus.FAILED
                # A run that raised has said why. One that was killed, or never began, has not.
                if not history.has_failed:
                    history.errors.append(described(error.with_traceback(None)))
        task = known.task_of(job.urn, history.call, job.queue)
        return task_result(
            task, result_id, status, history, job.enqueued_at, job.finished_at, value
        )

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:  # type: ignore[override]
        name, app = f"TASKS[{self.alias!r}]", get_app()
        if not apps.is_installed("babelqueue.django"):
            hint = 'Add "babelqueue.django" to INSTALLED_APPS.'
            yield checks.Error("No worker can run its tasks.", hint, name, "babelqueue.E001")
        for queue in sorted(self.queues):
            if problem := _problem_with(app, queue):
                text = f"The queue {queue!r} cannot be used: {problem}."
                yield checks.Error(text, "Change QUEUES.", name, "babelqueue.E002")
        if not self.supports_get_result:
            text = f"Results are not kept, as {app.transport.traits.name} cannot store them."
            hint = 'Set BABELQUEUE["state"] to the URL of a Redis, PostgreSQL or SQLite database.'
            yield checks.Warning(text, hint, name, "babelqueue.W001")

    def _add(self, task: "Task[..., Any]") -> None:
        """A task keeps the options of the first backend that saw it, until those change."""
        urn, options = known.urn_of(task), self._handler_options
        if urn in _owners and known.tasks[urn].func is task.func:
            alias, present = _owners[urn]
            if alias != self.alias or present == options:
                return
        known.tasks[urn] = task
        # Another backend's queues may not exist on this broker.
        queue = task.queue_name if task.backend == self.alias else None
        for_every_app(urn, partial(_register, task, options | {"queue": queue}))
        _owners[urn] = self.alias, options


def _handler_options(alias: str, given: Mapping[str, Any]) -> HandlerOptions:
    """The framework has no retries, so a task that was written for it gets one attempt."""
    options: Any = {**given, "max_attempts": given.get("max_attempts", 1)}
    try:
        if unknown := given.keys() - _OPTIONS:
            raise ConfigurationError(
                f"there is no {min(unknown)!r}; the options are {', '.join(sorted(_OPTIONS))}"
            )
        if options["max_attempts"] is None:
            raise ConfigurationError("max_attempts must be a number")
        Routes({}).add("urn:django:task", lambda data: None, options)
    except ConfigurationError as error:
        raise ImproperlyConfigured(f"the OPTIONS of TASKS[{alias!r}] are wrong: {error}") from None
    checked: HandlerOptions = options
    return checked


def _consume(queues: Iterable[str], app: DjangoQueue) -> None:
    app.added_queues |= dict.fromkeys(queues)


def _register(task: "Task[..., Any]", options: HandlerOptions, app: DjangoQueue) -> None:
    lifecycle = next((it for it in app.middlewares.members if isinstance(it, TaskLifecycle)), None)
    if not lifecycle:
        app.middlewares.add(lifecycle := TaskLifecycle(app))
    urn, has_store = known.urn_of(task), app.features.optional_state() is not None
    options = options | {"track": has_store, "replace": True}
    # Past `DjangoQueue`, so that an override does not inherit a `track` that suits only this app.
    BabelQueue.register(app, urn, _handler_of(task.func), **options)
    lifecycle.routes[urn] = app.routes[urn]


def _handler_of(function: Any) -> Handler:
    def plain(data: dict[str, Any]) -> Any:
        return function(*data["args"], **data["kwargs"])

    async def on_loop(data: dict[str, Any]) -> Any:
        return await plain(data)

    return on_loop if inspect.iscoroutinefunction(function) else plain


def _problem_with(app: BabelQueue, queue: str) -> str | None:
    if queue in app.publisher.fan_out:
        return "it has subscribers, and each would run the task"
    try:
        app.transport.check(Outgoing(queue, b"{}", Summary()))
    except BabelQueueError as error:
        return str(error)
    return None
