"""The project's one app, made from the `BABELQUEUE` setting."""

import inspect
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from babelqueue.app import BabelQueue
from babelqueue.django.databases import with_sound_connections
from babelqueue.django.on_commit import is_called_from_a_transaction, postpone_until_commit
from babelqueue.exceptions import ConfigurationError
from babelqueue.publishing.options import PublishOptions
from babelqueue.worker.routes import Handler, HandlerOptions


class SettingError(ConfigurationError, ImproperlyConfigured):
    """`BABELQUEUE` is wrong."""


class DjangoQueue(BabelQueue):
    """Publishes on commit, and looks after the database connections of its handlers."""

    def __init__(self, **options: Any) -> None:
        self.registrations: dict[str, tuple[Handler, HandlerOptions]] = {}
        super().__init__(**options)
        self.publisher.postpone = partial(postpone_until_commit, self.publisher)

    async def apublish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str:
        if await is_called_from_a_transaction():
            return await sync_to_async(self.publish)(urn, data, **options)
        return await super().apublish(urn, data, **options)

    async def apublish_many(
        self,
        urn: str,
        payloads: Iterable[Any] | AsyncIterable[Any],
        **options: Unpack[PublishOptions],
    ) -> list[str]:
        if not await is_called_from_a_transaction():
            return await super().apublish_many(urn, payloads, **options)
        if isinstance(payloads, AsyncIterable):
            payloads = [data async for data in payloads]
        return await sync_to_async(self.publish_many)(urn, payloads, **options)

    def register(self, urn: str, fn: Handler, **options: Unpack[HandlerOptions]) -> None:
        super().register(urn, fn, **options)
        self.registrations[urn] = fn, options | {"replace": True}

    def _wrap(self, urn: str, handler: Handler) -> Handler:
        return super()._wrap(urn, with_sound_connections(handler))


_lock = threading.RLock()
_apps: list[DjangoQueue | None] = [None]
"""The project's app, then one for each `override_settings` that is in force."""


def get_app() -> BabelQueue:
    if app := _apps[-1]:
        return app
    with _lock:
        _apps[-1] = app = _apps[-1] or _make_app()
        return app


def publish(urn: str, data: Any, **options: Unpack[PublishOptions]) -> str:
    """Inside `atomic()` the message is checked now, and sent once the transaction commits."""
    return get_app().publish(urn, data, **options)


def reset() -> None:
    """Close and forget the app. The next `get_app` makes a new one."""
    with _lock:
        app, _apps[-1] = _apps[-1], None
    if app:
        app.close()


def _make_app() -> DjangoQueue:
    options = getattr(settings, "BABELQUEUE", {})
    if not isinstance(options, Mapping):
        raise SettingError(f"BABELQUEUE must be a dict, not {type(options).__name__}")
    known = inspect.signature(BabelQueue).parameters
    for name in options:
        if name not in known:
            raise SettingError(
                f"BABELQUEUE has no option {name!r}; its options are {', '.join(sorted(known))}"
            )
    try:
        app = DjangoQueue(**options)
    except ConfigurationError as error:
        raise SettingError(f"BABELQUEUE is wrong: {error}") from error
    # Handlers register on import, which does not happen again for overridden settings.
    for overridden in filter(None, _apps):
        for urn, (handler, handler_options) in overridden.registrations.items():
            app.register(urn, handler, **handler_options)
    return app


@receiver(setting_changed)
def _follow_override(setting: str, enter: bool, **details: Any) -> None:
    if setting != "BABELQUEUE":
        return
    if enter:
        _apps.append(None)
    else:
        reset()
        # This module may have been imported inside the override.
        _apps[:] = _apps[:-1] or [None]
