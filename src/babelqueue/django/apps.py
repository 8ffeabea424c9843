"""What happens when Django starts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from django.apps import AppConfig
from django.conf import settings
from django.utils.module_loading import autodiscover_modules, import_string

from babelqueue.django.project import configured_options, get_app, import_lifespan


class BabelQueueConfig(AppConfig):
    name = "babelqueue.django"
    label = "babelqueue"
    verbose_name = "BabelQueue"

    def ready(self) -> None:
        get_app()  # so that a wrong setting stops the start, and not the first request
        if isinstance(path := configured_options().get("lifespan"), str):
            import_lifespan(path)
        autodiscover_modules("babelqueue_handlers")
        for alias, backend in _task_backends():
            if discover := getattr(backend, "discover_tasks", None):
                discover(alias)


def _task_backends() -> Iterator[tuple[str, object]]:
    """The classes in `TASKS`. Before Django 6, a project may use that name for anything."""
    setting = getattr(settings, "TASKS", None)
    for alias, params in setting.items() if isinstance(setting, Mapping) else ():
        if isinstance(params, Mapping) and isinstance(path := params.get("BACKEND"), str):
            with suppress(ImportError):  # The tasks framework reports it.
                yield alias, import_string(path)
