"""The tasks that this process has defined. A message can only choose among them."""

import sys
from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.utils.module_loading import autodiscover_modules

from babelqueue.django.task_backend.framework import BaseTaskBackend, Task
from babelqueue.django.task_backend.records import TaskCall
from babelqueue.django.task_backend.results import as_called

tasks: "dict[str, Task[..., Any]]" = {}
"""By URN."""
backends: dict[str, type[BaseTaskBackend]] = {}
"""By alias, for those that are ours."""


def urn_of(task: "Task[..., Any]") -> str:
    return f"urn:django:task:{task.module_path}"


def task_of(urn: str, call: TaskCall, queue: str) -> "Task[..., Any]":
    """The known task, with the options that it was enqueued with."""
    alias = call.backend if call.backend in backends else next(iter(backends))
    return as_called(tasks[urn], call, queue, alias)


def tasks_of_installed_apps() -> "Iterator[Task[..., Any]]":
    """Those of other backends too, since `using(backend=...)` can send them here."""
    autodiscover_modules("tasks")
    packages = tuple(f"{config.name}.tasks." for config in apps.get_app_configs())
    for name, module in list(sys.modules.items()):
        if module and f"{name}.".startswith(packages):
            # Not `isinstance`, which would evaluate a lazy object.
            yield from [each for each in vars(module).values() if issubclass(type(each), Task)]
