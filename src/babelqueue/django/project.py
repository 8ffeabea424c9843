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
from django.utils.module_loading import import_string

from babelqueue.app import BabelQueue
from babelqueue.core.hooks import EventName, Hook
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.core.middleware import CatchUp, Middleware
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
from babelqueue.jobs.job import AnyJob
from babelqueue.jobs.router import Router
from babelqueue.publishing.connections import is_djangos
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.transaction import Transaction
from babelqueue.worker.lifespan import Lifespan, check_lifespan, manager_of
from babelqueue.worker.run_options import Queues

T = TypeVar("T")
G = TypeVar("G", bound=Callable[[Any], Any])
K = TypeVar("K", bound=Hook)


class SettingError(ConfigurationError, ImproperlyConfigured):
    """`BABELQUEUE` is wrong."""


class DjangoQueue(BabelQueue):
    """Publishes on commit, relays what that leaves, and looks after database connections."""

    def __init__(self, **options: Any) -> None:
        self.registrations: dict[str, tuple[Handler, HandlerOptions]] = {}
        self.added_queues: dict[str, None] = {}
        """Queues that workers consume by default, although no handler names them."""
        self._routers: list[Router] = []
        self._generators: list[Callable[[Any], Any]] = []
        self._hooks: list[tuple[EventName, Hook]] = []
        self._inherited: list[object] = []
        if isinstance(path := options.get("lifespan"), str):
            # Imported later, because its module may need the models, or this app.
            options["lifespan"] = lambda app: manager_of(import_lifespan(path), app)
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

    def add_job(self, job: AnyJob) -> None:
        super().add_job(job)
        job.app = get_app

    def include(self, router: Router) -> None:
        super().include(router)
        self._routers.append(router)

    def middleware(self, function: G) -> G:
        if function not in self._inherited:
            super().middleware(function)
            self._generators.append(function)
        return function

    def queues_to_consume(self, queues: Queues) -> list[str]:
        named = super().queues_to_consume(queues)
        return named if queues else list(dict.fromkeys([*named, *self.added_queues]))

    def inherit(self, overridden: "DjangoQueue") -> None:
        """Declarations are made on import, which does not happen again for overridden settings."""
        for router in overridden._routers:
            self.include(router)
        for urn, (handler, options) in overridden.registrations.items():
            self.register(urn, handler, **options)
        for schedule in overridden.features.schedules.values():
            schedule.add_to(self.features.schedules)
        for function in overridden._generators:
            self.middleware(function)
        for event, hook in overridden._hooks:
            self.on(event)(hook)
        self._inherited = [*self._generators, *self._hooks]

    def on(self, event: EventName) -> Callable[[K], K]:
        def decorate(hook: K) -> K:
            if (event, hook) in self._inherited:
                return hook
            # A publish hook runs in the publisher's own request, and a bad one is refused.
            as_it_is = event in ("publishing", "published") or not callable(hook) or is_async(hook)
            add(hook if as_it_is else with_connection_cleanup(hook))
            self._hooks.append((event, hook))
            return hook

        add: Callable[[Hook], object] = super().on(event)
        return decorate


class _SendOnCommit(Middleware):
    def __init__(self, app: BabelQueue) -> None:
        self._app = app

    def defer(self, messages: Sequence[Outgoing]) -> Duplicates | None:
        return postpone_until_commit(self._app.publisher, messages)

    def running(self) -> AbstractContextManager[CatchUp]:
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
_declarations: dict[str, Callable[[DjangoQueue], None]] = {}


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


def for_every_app(name: str, declare: Callable[[DjangoQueue], None]) -> None:
    """Call `declare` with the apps that exist, and with each that is made later."""
    with _lock:
        for app in filter(None, _apps):
            declare(app)
        _declarations[name] = declare


def import_lifespan(path: str) -> Lifespan | None:
    try:
        return check_lifespan(import_string(path))
    except (ImportError, ConfigurationError) as error:
        raise SettingError(f"BABELQUEUE's lifespan {path!r} is wrong: {error}") from error


def configured_options() -> Mapping[str, Any]:
    options = getattr(settings, "BABELQUEUE", {})
    if not isinstance(options, Mapping):
        raise SettingError(f"BABELQUEUE must be a dict, not {type(options).__name__}")
    known = inspect.signature(BabelQueue).parameters
    for name in options:
        if name not in known:
            raise SettingError(
                f"BABELQUEUE has no option {name!r}; its options are {', '.join(sorted(known))}"
            )
    return options


def _make_app() -> DjangoQueue:
    options = configured_options()
    try:
        app = DjangoQueue(**options)
    except ConfigurationError as error:
        raise SettingError(f"BABELQUEUE is wrong: {error}") from error
    for declare in _declarations.values():
        declare(app)
    for overridden in filter(None, _apps):
        app.inherit(overridden)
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
