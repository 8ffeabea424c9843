"""Runs an app's handlers in the test's own thread, one message at a time, without waiting."""

import asyncio
import contextvars
from collections.abc import Awaitable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from babelqueue.app import BabelQueue, Queues
from babelqueue.exceptions import ConfigurationError, Retry, seconds
from babelqueue.transports.base import check_queue_name
from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.transports.sqlite import SqliteTransport
from babelqueue.transports.sqlite.schema import DELAYED
from babelqueue.worker.bridges import in_own_context
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.routes import Call, is_unfinished
from babelqueue.worker.settings import check_count


def drain(
    app: BabelQueue,
    queue: Queues = None,
    *,
    raise_errors: bool = True,
    max_messages: int | None = None,
    timeout: float = 1.0,
) -> int:
    """Handle messages until none is left, and return how many were delivered.

    A handler's error is raised once its message is settled. A broker counts as empty after
    `timeout` seconds of silence; the embedded queue needs no such wait.
    """
    if asyncio._get_running_loop():
        raise ConfigurationError("an event loop is running; use `await adrain(app)` there")
    runner = asyncio.Runner()

    def wait_for(awaitable: Awaitable[Any]) -> None:
        runner.run(_finished(awaitable), context=contextvars.copy_context())

    with closing(runner), closing(_Drain(app, queue, raise_errors, max_messages, timeout)) as run:
        for line, delivery in run.deliveries:
            line.finish(contextvars.copy_context().run(line.run, delivery, wait_for))
    return run.count


async def adrain(
    app: BabelQueue,
    queue: Queues = None,
    *,
    raise_errors: bool = True,
    max_messages: int | None = None,
    timeout: float = 1.0,
) -> int:
    """`drain`, with async handlers on the running event loop."""
    task = asyncio.current_task()

    def is_cancelled() -> bool:
        return bool(task and task.cancelling())

    with closing(_Drain(app, queue, raise_errors, max_messages, timeout)) as run:
        for line, delivery in run.deliveries:
            running = line.run_on_loop(delivery, asyncio.to_thread, is_cancelled)
            line.finish(await in_own_context(running))
    return run.count


async def _finished(result: Any) -> None:
    while is_unfinished(result):
        result = await result


class _Line(Dispatcher):
    """One queue, under the worker's own rules."""

    def __init__(self, app: BabelQueue, queue: str, raise_errors: bool) -> None:
        self.holdings = Holdings(app.transport, queue)
        super().__init__(app._policy(queue, app.routes), self.holdings, app._hooks)
        self._raise_errors = raise_errors
        self._error: BaseException | None = None

    def failed(self, call: Call, error: BaseException) -> Settlement:
        settlement = super().failed(call, error)
        is_planned = isinstance(error, Retry) and settlement.action is Action.RETRY
        # What is not an Exception, such as a test runner's own failure, is never swallowed.
        if (self._raise_errors and not is_planned) or not isinstance(error, Exception):
            self._error = error
        return settlement

    def finish(self, settlement: Settlement) -> None:
        if settlement.action is Action.RETRY and settlement.copy:
            settlement.delay = settlement.copy.delay = 0.0
        # A released message would come straight back, so it stays held until the end.
        if settlement.action is not Action.RELEASE:
            self.holdings.add([settlement])
            self.holdings.settle()
        self.holdings.renew()
        if error := self._error or self.holdings.refusal:
            raise error


class _Drain:
    def __init__(
        self, app: BabelQueue, queues: Queues, raise_errors: bool, most: int | None, timeout: float
    ) -> None:
        names = [queues] if isinstance(queues, str) else queues or [app.queue]
        self._lines = {name: _Line(app, check_queue_name(name), raise_errors) for name in names}
        self._transport = app.transport
        self._timeout = seconds("timeout", timeout)
        self.count = 0
        if most is not None:
            check_count("max_messages", most, least=0)
        self.deliveries: Iterator[tuple[_Line, Delivery]] = islice(iter(self._next, None), most)

    def close(self) -> None:
        for line in self._lines.values():
            with closing(line.holdings):
                line.holdings.release_everything()

    def _next(self) -> tuple[_Line, Delivery] | None:
        if not isinstance(self._transport, SqliteTransport):
            return self._reserve(0) or self._reserve(self._timeout)
        while not (found := self._reserve(0)):
            if not _make_next_due(self._transport, list(self._lines)):
                return None
        return found

    def _reserve(self, wait: float) -> tuple[_Line, Delivery] | None:
        for line in self._lines.values():
            for delivery in line.holdings.reserve(1, wait):
                self.count += 1
                return line, delivery
        return None


def _make_next_due(transport: SqliteTransport, queues: list[str]) -> bool:
    """One at a time, so that delayed messages run in the order in which they would fall due."""
    statement = f"""
        UPDATE messages SET rank = 0 WHERE seq = (
            SELECT seq FROM messages WHERE queue IN ({",".join("?" * len(queues))})
            AND state = {DELAYED} ORDER BY rank, seq LIMIT 1)
    """
    return bool(transport._database.write(lambda db: db.execute(statement, queues).rowcount))
