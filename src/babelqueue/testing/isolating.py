"""Moves an app, with its handlers, to an empty queue and state store for one test."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from babelqueue.app import BabelQueue
from babelqueue.transports.registry import in_memory_like

App = TypeVar("App", bound=BabelQueue)


@contextmanager
def isolate(app: App) -> Iterator[App]:
    """In the block, the app works in memory, and refuses what its own broker would refuse."""
    from babelqueue.outbox.in_worker import RelayInWorker

    with ExitStack() as stack:
        transport = stack.enter_context(in_memory_like(app.transport))
        if app.features.optional_state() is None:
            transport.backend = None  # so that what needs a store is refused here too
        stack.callback(app.switch_to(transport))
        stack.callback(setattr, app, "is_isolated", app.is_isolated)
        app.is_isolated = True
        # A relay would move the real outbox's rows into memory, where they would be lost.
        for relay in [it for it in app.middlewares.members if isinstance(it, RelayInWorker)]:
            app.middlewares.remove(relay)
            stack.callback(app.middlewares.add, relay)
        yield app
