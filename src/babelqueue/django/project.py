"""The project's one app, made from the `BABELQUEUE` setting."""

import inspect
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, Unpack

from asgiref.sync import AsyncToSync, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from babelqueue.app import BabelQueue
from babelqueue.core.hooks import EventName, Hook
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.core.middleware import Middleware
from babelqueue.core.routes import HandlerOptions, check_urn
from babelqueue.core.signatures import Handler, is_async
from babelqueue.django.connection import writer_on
from babelqueue.django.databases import ConnectionCleanup, with_connection_cleanup
from babelqueue.django.on_commit import (
    is_inside_atomic,
    open_transactions,
    postpone_until_commit,
    watch_for_rollback,
)
from babelqueue.django.relaying import relaying
from babelqueue.exceptions import BabelQueueError, ConfigurationError
from babelqueue.publishing.connections import is_djangos
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.transaction import Transaction

T = TypeVar("T")
K = TypeVar("K", bound=Hook)


class SettingError(ConfigurationError, ImproperlyConfigured):
    """`BABELQUEUE` is wrong."""


class DjangoQueue(BabelQueue):
    """Publishes on commit, relays what that leaves, and looks after database connections."""

    def __init__(self, **options: Any) -> None:
        self.registrations: dict[str, tuple[Handler, HandlerOptions]] = {}
        super().__init__(**options)
        self.publisher.writer_on = writer_on
        self.publisher.watch_for_rollback = watch_for_rollback
        self.middlewares.add(_SendOnCommit(self))
        self.middlewares.add(ConnectionCleanup())

    async def apublish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str:
        if blocks := await _callers_atomic_blocks(options):
            return await _inside(blocks, partial(self.publish, urn, data, **options))
        return await super().apublish(urn, data, **options)

    async def apublish_many(
        self,
        urn: str,
        payloads: Iterable[Any] | AsyncIterable[Any],
        **options: Unpack[PublishOptions],
    ) -> list[str]:
        if not (blocks := await _callers_atomic_blocks(options)):
            return await super().apublish_many(urn, payloads, **options)
        if isinstance(payloads, AsyncIterable):
            payloads = [data async for data in payloads]
        return await _inside(blocks, partial(self.publish_many, urn, payloads, **options))

    def transaction(self, *, ack: bool = False) -> Transaction:
        if ack and is_inside_atomic():
            raise ConfigurationError(
                "transaction(ack=True) cannot be inside atomic(), whose rollback could undo "
                "neither the ack nor the publishes; put atomic() inside the transaction instead"
            )
        return super().transaction(ack=ack)

    def register(self, urn: str, fn: Handler, **options: Unpack[HandlerOptions]) -> None:
        super().register(urn, fn, **options)
        # A coroutine needs its connections looked after as such, even behind a plain decorator.
        route = self.routes[check_urn(urn)]
        route.is_async |= route.wraps_async
        self.registrations[urn] = fn, options | {"replace": True}

    def on(self, event: EventName) -> Callable[[K], K]:
        def decorate(hook: K) -> K:
            # A publish hook runs in the publisher's own request, and a bad one is refused.
            as_it_is = event in ("publishing", "published") or not callable(hook) or is_async(hook)
            add(hook if as_it_is else with_connection_cleanup(hook))
            return hook

        add: Callable[[Hook], object] = super().on(event)
        return decorate


class _SendOnCommit(Middleware):
    def __init__(self, app: BabelQueue) -> None:
        self._app = app

    def defer(self, messages: Sequence[Outgoing]) -> Duplicates | None:
        return postpone_until_commit(self._app.publisher, messages)

    def running(self) -> AbstractContextManager[object]:
        return relaying(self._app)


def _atomic_blocks() -> list[object]:
    return [block for each in open_transactions() for block in each.atomic_blocks]


async def _callers_atomic_blocks(options: PublishOptions) -> list[object]:
    """Under `async_to_sync`, the thread that waits for this coroutine may be in `atomic()`."""
    if (connection := options.get("connection")) is not None and not is_djangos(connection):
        return []
    if getattr(AsyncToSync.executors, "current", None) is None:
        return []  # No thread waits for it, and sync_to_async might block or deadlock.
    try:
        return await sync_to_async(_atomic_blocks)()
    except RuntimeError:  # That thread has stopped waiting, or is this one.
        return []


async def _inside(blocks: list[object], publish: Callable[[], T]) -> T:
    def if_still_open() -> T:
        if _atomic_blocks()[: len(blocks)] != blocks:
            raise BabelQueueError(
                "the message was not published, because its atomic() block ended first; "
                "await each publish before the block ends"
            )
        return publish()

    return await sync_to_async(if_still_open)()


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
    """Inside `atomic()` the message is saved in the transaction, and sent at its commit."""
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
        for schedule in overridden.features.schedules.values():
            schedule.add_to(app.features.schedules)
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
