"""Makes the framework's `TaskResult`."""

import dataclasses
import traceback
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from babelqueue.django.task_backend.framework import Task, TaskError, TaskResult, TaskResultStatus
from babelqueue.django.task_backend.records import History, TaskCall
from babelqueue.envelope.text import well_formed
from babelqueue.jobs.tracking.records import time_of

_LONGEST_TRACEBACK = 20_000


def as_called(task: "Task[..., Any]", call: TaskCall, queue: str, alias: str) -> "Task[..., Any]":
    """Unlike `using`, it refuses nothing: the message exists, whatever the settings now allow."""
    changes = {
        "priority": call.priority,
        "run_after": call.run_after,
        "queue_name": queue,
        "backend": alias,
    }
    copy = object.__new__(type(task))
    for field in dataclasses.fields(task):
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(task, field.name)))
    return copy


def task_result(
    task: "Task[..., Any]",
    message_id: str,
    status: TaskResultStatus,
    history: History,
    enqueued_at: datetime | None,
    finished_at: datetime | None = None,
    return_value: object = None,
) -> "TaskResult[..., Any]":
    starts = history.starts
    result: TaskResult[..., Any] = TaskResult(
        task=task,
        id=message_id,
        status=status,
        enqueued_at=_as_project_time(enqueued_at),
        started_at=_as_project_time(time_of(starts[0][1])) if starts else None,
        last_attempted_at=_as_project_time(time_of(starts[-1][1])) if starts else None,
        finished_at=_as_project_time(finished_at),
        args=history.call.args,
        kwargs=history.call.kwargs,
        backend=task.backend,
        errors=[TaskError(exception_class_path=path, traceback=it) for path, it in history.errors],
        worker_ids=[worker for worker, _ in starts],
    )
    # The class is frozen, and its constructor does not take this field.
    object.__setattr__(result, "_return_value", return_value)
    return result


def described(error: BaseException) -> tuple[str, str]:
    """As an item of `History.errors`."""
    text = well_formed("".join(traceback.format_exception(error)))
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]}\n...\n{text[-_LONGEST_TRACEBACK // 2 :]}"
    return f"{type(error).__module__}.{type(error).__qualname__}", text


def _as_project_time(moment: datetime | None) -> datetime | None:
    if moment is None or settings.USE_TZ or timezone.is_naive(moment):
        return moment
    return timezone.make_naive(moment)
