"""The middleware that keeps each task's history and sends the framework's signals."""

import json
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from asgiref.sync import sync_to_async
from django.dispatch import Signal

from babelqueue.app import BabelQueue
from babelqueue.core.context import Call, Postpone
from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.routes import Route
from babelqueue.core.steps import Steps, Wait
from babelqueue.django.task_backend import known
from babelqueue.django.task_backend.framework import (
    TaskContext,
    TaskResult,
    TaskResultStatus,
    signals,
)
from babelqueue.django.task_backend.records import History, StoredHistory, TaskCall, save_calls
from babelqueue.django.task_backend.results import described, task_result
from babelqueue.exceptions import (
    BabelQueueError,
    JobCancelled,
    JobFailed,
    Reject,
    ResultUnavailable,
    Snooze,
)
from babelqueue.jobs.current import CurrentJob
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import time_of, warn_unrecorded
from babelqueue.jobs.tracking.results import encode_result

log = logging.getLogger("babelqueue.django")

_MOST_ERRORS = 20


class _Message(msgspec.Struct):
    data: TaskCall


class TaskLifecycle(Middleware):
    depth = 2.5
    """Inside the care of database connections, since signal receivers may use them."""

    def __init__(self, app: BabelQueue) -> None:
        self.routes: dict[str, Route] = {}
        """Those of tasks, by URN."""
        self._app = app

    def confirmed(self, messages: Sequence[Outgoing]) -> None:
        calls = []
        for message in messages:
            if message.summary.urn in self.routes:
                with suppress(msgspec.DecodeError):  # The worker will reject it.
                    calls.append((message, msgspec.json.decode(message.body, type=_Message).data))
        if calls and (store := self._store()):
            try:
                save_calls(store, [(each.summary.id, call, each.delay) for each, call in calls])
            except BabelQueueError as error:
                warn_unrecorded("their tasks have no result until they run", error)
        for message, call in calls:
            summary = message.summary
            task = known.task_of(summary.urn, call, message.queue)
            at = time_of((summary.created_at or 0) / 1000)
            result = task_result(task, summary.id, TaskResultStatus.READY, History(call), at)
            _send(signals.task_enqueued, result)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        if self.routes.get(call.envelope.job) is not call.route:
            return proceed(data)
        return self._steps(call, data, proceed)

    def _steps(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        run = _TaskRun(call, data, self._store())
        arguments = yield _step(run.start)
        try:
            value = yield from proceed(arguments)
        except Snooze:
            yield _step(run.snoozed)
            raise
        except GeneratorExit:
            raise  # The caller has gone, and can take no further step.
        except BaseException as error:
            yield _step(partial(run.failed, error))
            raise
        yield _step(partial(run.succeeded, value))
        return value

    def _store(self) -> JobStore | None:
        features = self._app.features
        return features.require("a task's result").store if features.optional_state() else None


class _TaskRun:
    def __init__(self, call: Call, data: dict[str, Any], store: JobStore | None) -> None:
        try:
            task_call = msgspec.convert(data, TaskCall)
        except msgspec.ValidationError as error:
            raise Reject(f"its data is not a call of a task: {error}") from None
        self._job = job = CurrentJob(call)
        self._route = call.route
        self._withholds_errors = bool(call.plaintexts)
        self._task = known.task_of(job.urn, task_call, job.queue)
        self._stored = StoredHistory(store, job.id, task_call) if store and job.id else None
        self._now = store.now if store else time.time
        # With no store, all that is known of earlier runs is their number.
        earlier = min(job.attempt, call.route.max_attempts or 1) - 1
        self._history = History(task_call, [("unknown", 0.0)] * earlier)

    def start(self) -> dict[str, Any]:
        """Returns the arguments for the task's function."""

        def add_this_run(history: History) -> None:
            history.starts.append((f"{socket.gethostname()}:{os.getpid()}", self._now()))
            history.has_failed = False

        call = self._history.call
        try:
            self._update(add_this_run, is_finished=False)
        except BabelQueueError as error:
            raise Postpone(f"the start of its task could not be recorded: {error}") from None
        result = self._result(TaskResultStatus.RUNNING)
        _send(signals.task_started, result)
        context = [TaskContext(task_result=result)] if self._task.takes_context else []
        return {"args": [*context, *call.args], "kwargs": call.kwargs}

    def succeeded(self, value: object) -> None:
        unavailable = None
        if self._stored and value is not None:
            try:
                value = json.loads(encode_result(value))
            except Exception as error:  # Dumping a model runs the user's code.
                unavailable = ResultUnavailable(f"its result could not be stored: {error}")
        if unavailable:
            return self._fail(unavailable, is_final=True)
        self._record(lambda history: None, is_finished=True)
        return _send(signals.task_finished, self._result(TaskResultStatus.SUCCESSFUL, value))

    def snoozed(self) -> None:
        def forget_this_run(history: History) -> None:
            del history.starts[-1:]

        self._record(forget_this_run, is_finished=False)

    def failed(self, error: BaseException) -> None:
        job, route = self._job, self._route
        is_last = job.attempt >= (route.max_attempts or 1) or route.at_most_once
        if job.is_cancelled:
            self._fail(JobCancelled(f"job {job.id!r} was cancelled"), is_final=True)
        # Anything else interrupts a worker that is stopping, which gives the message back.
        elif isinstance(error, Exception | SystemExit):
            self._fail(error, is_final=is_last or isinstance(error, (Reject, route.permanent)))

    def _fail(self, error: BaseException, is_final: bool) -> None:
        def add_error(history: History) -> None:
            history.errors = [*history.errors, described(error)][-_MOST_ERRORS:]
            history.has_failed = is_final

        self._record(add_error, is_finished=is_final)
        if is_final:
            send = partial(_send, signals.task_finished, self._result(TaskResultStatus.FAILED))
            # The framework logs the error that is being handled, which may quote decrypted fields.
            _while_handling(self._shown(error), send)

    def _shown(self, error: BaseException) -> BaseException:
        return JobFailed(f"{type(error).__name__} (withheld)") if self._withholds_errors else error

    def _update(self, change: Callable[[History], None], *, is_finished: bool) -> None:
        if self._stored:
            self._history = self._stored.update(change, is_finished=is_finished)
        else:
            change(self._history)

    def _record(self, change: Callable[[History], None], *, is_finished: bool) -> None:
        """The task has run, so an error of the store must not change its fate."""
        try:
            self._update(change, is_finished=is_finished)
        except BabelQueueError as error:
            log.warning("the end of task %r could not be recorded: %s", self._job.id, error)
            change(self._history)

    def _result(self, status: TaskResultStatus, value: object = None) -> "TaskResult[..., Any]":
        job = self._job
        enqueued_at = time_of((job.meta.get("created_at") or 0) / 1000)
        finished_at = None if status == TaskResultStatus.RUNNING else time_of(time.time())
        return task_result(
            self._task, job.id, status, self._history, enqueued_at, finished_at, value
        )


def _step(function: Callable[[], Any]) -> Wait:
    """For an async task, it runs in the thread that has the message's database connections."""
    return Wait(function, lambda: sync_to_async(function)())


def _while_handling(error: BaseException, function: Callable[[], None]) -> None:
    """Call `function` with `error` in `sys.exc_info()`, where receivers look for it."""
    frames, context = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = frames, context
        function()


def _send(signal: Signal, result: "TaskResult[..., Any]") -> None:
    """Django logs a receiver's error. Raising it would repeat a publish or fail a healthy task."""
    signal.send_robust(known.backends[result.backend], task_result=result)
