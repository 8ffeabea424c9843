"""Looks after the database connections of handlers."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.core.context import Call
from babelqueue.core.hooks import Event, Hook
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.routes import ReceiveRoute
from babelqueue.core.steps import Steps


class ConnectionCleanup(Middleware):
    """Treats each message as Django treats a request."""

    depth = 2

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        if isinstance(call.route, ReceiveRoute):  # The connections are its caller's.
            return proceed(data)
        return (_as_asgi_request if call.route.is_async else _as_wsgi_request)(proceed(data))

    @contextmanager
    def in_thread(self) -> Iterator[None]:
        """The thread may never serve another message, so it cannot keep its connections."""
        try:
            yield
        finally:
            _close_connections()


def with_connection_cleanup(hook: Hook) -> Hook:
    """Wrap a hook, whose thread has database connections of its own."""

    def wrapper(event: Event) -> None:
        drop_dead_connections()
        try:
            hook(event)
        finally:
            drop_expired_connections()

    return wrapper


def drop_dead_connections() -> None:
    """Close dead and expired connections, which Django finds only when a query fails."""
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()
        if connection.connection is not None and not connection.is_usable():
            connection.close()


def drop_expired_connections() -> None:
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()


def _as_wsgi_request(steps: Steps) -> Steps:
    drop_dead_connections()
    try:
        return (yield from steps)
    finally:
        drop_expired_connections()


def _as_asgi_request(steps: Steps) -> Steps:
    """The message's queries get a thread, and so connections, that no other message shares."""
    own_thread = ThreadSensitiveContext()
    yield own_thread.__aenter__
    try:
        return (yield from steps)
    finally:
        yield lambda: _leave(own_thread)


async def _leave(own_thread: AbstractAsyncContextManager[object]) -> None:
    try:
        await sync_to_async(_close_connections)()
    finally:
        await own_thread.__aexit__(None, None, None)


def _close_connections() -> None:
    for connection in _idle_connections():
        connection.close()


def _idle_connections() -> list[BaseDatabaseWrapper]:
    """Open, and not inside a transaction of the caller's, such as a `TestCase`."""
    return [
        each
        for each in connections.all(initialized_only=True)
        if each.connection is not None and not each.in_atomic_block
    ]
