"""Looks after the database connections of handlers."""

import inspect
from contextlib import AbstractAsyncContextManager
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.worker.routes import Handler, is_async
from babelqueue.worker.wrapping import Run, Steps, wrap_handler


def with_sound_connections(handler: Handler) -> Handler:
    """Treat each message as Django treats a request."""
    on_loop = is_async(handler) or is_async(inspect.unwrap(handler))
    return wrap_handler(handler, _as_asgi_request if on_loop else _as_wsgi_request)


def drop_dead_connections() -> None:
    """Expired ones too. Django would find a dead one by failing a query, and so a message."""
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()
        if connection.connection is not None and not connection.is_usable():
            connection.close()


def drop_expired_connections() -> None:
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()


def _as_wsgi_request(data: Any, meta: Any, envelope: Any) -> Steps:
    drop_dead_connections()
    try:
        return (yield Run(data))
    finally:
        drop_expired_connections()


def _as_asgi_request(data: Any, meta: Any, envelope: Any) -> Steps:
    """The message's queries get a thread, and so connections, that no other message shares."""
    own_thread = ThreadSensitiveContext()
    yield own_thread.__aenter__
    try:
        return (yield Run(data))
    finally:
        yield lambda: _leave(own_thread)


async def _leave(own_thread: AbstractAsyncContextManager[object]) -> None:
    def close_connections() -> None:
        for connection in _idle_connections():
            connection.close()

    try:
        await sync_to_async(close_connections)()
    finally:
        await own_thread.__aexit__(None, None, None)


def _idle_connections() -> list[BaseDatabaseWrapper]:
    """Open, and not inside a transaction of the caller's, such as a `TestCase`."""
    return [
        each
        for each in connections.all(initialized_only=True)
        if each.connection is not None and not each.in_atomic_block
    ]
