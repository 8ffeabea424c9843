"""The tasks framework in use: the backport if it is an installed app, and otherwise Django's."""

from typing import TYPE_CHECKING

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

_HAS_BACKPORT = any(name.partition(".")[0] == "django_tasks" for name in settings.INSTALLED_APPS)

if TYPE_CHECKING or (django.VERSION >= (6, 0) and not _HAS_BACKPORT):
    from django.tasks import signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
elif _HAS_BACKPORT:
    from django_tasks import signals, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist
else:
    raise ImproperlyConfigured(
        'before Django 6, tasks need the package django-tasks, with "django_tasks" in '
        "INSTALLED_APPS"
    )

__all__ = [
    "BaseTaskBackend",
    "InvalidTask",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "signals",
    "task_backends",
]
