"""Runs awaitables for threads, and plain functions for an event loop.

Both use daemon threads. An executor's threads would keep a process with a stuck handler alive.
Outcomes cross as values, since futures mistreat `SystemExit` and `StopIteration`.
"""

import asyncio
import contextlib
import contextvars
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from queue import SimpleQueue
from typing import Any, TypeVar

from babelqueue.worker.routes import is_unfinished

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]


def run_to_the_end(
    main: Coroutine[Any, Any, T], loop: Callable[[], asyncio.AbstractEventLoop] | None = None
) -> T:
    """`asyncio.run`, except that `sys.exit()` in a handler's own task fails only that task."""
    with asyncio.Runner(loop_factory=loop) as runner:
        task = runner.get_loop().create_task(main)
        while not task.done():
            with contextlib.suppress(SystemExit):
                runner.get_loop().run_until_complete(task)
        return task.result()


@types.coroutine
def in_own_context(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await it in a copy of the context, as a task of its own would, at a tenth of the cost."""
    run = contextvars.copy_context().run
    resume: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            awaited = run(resume, value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        threading.Thread(target=self._run, name="babelqueue-loop", daemon=True).start()

    def wait_for(self, awaitable: Awaitable[Any]) -> None:
        error = asyncio.run_coroutine_threadsafe(_error_of(awaitable), self._loop).result()
        if error is not None:
            raise error

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        run_to_the_end(self._closed.wait(), lambda: self._loop)


async def _error_of(result: Any) -> BaseException | None:
    try:
        while is_unfinished(result):
            result = await result
    except BaseException as error:
        return error
    return None


class DaemonThreads:
    """Grows to the number of calls that run at once. For one event loop."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = 0
        self._busy = 0

    async def call(self, function: Callable[[], Any]) -> Any:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        done: asyncio.Future[_Outcome] = loop.create_future()

        def deliver(outcome: _Outcome) -> None:
            self._busy -= 1
            if not done.cancelled():
                done.set_result(outcome)

        def job() -> None:
            try:
                outcome: _Outcome = context.run(function), None
            except BaseException as error:
                outcome = None, error
            with contextlib.suppress(RuntimeError):  # the loop ended first
                loop.call_soon_threadsafe(deliver, outcome)

        self._busy += 1
        if self._busy > self._threads:
            self._threads += 1
            threading.Thread(target=self._work, name="babelqueue-lane", daemon=True).start()
        self._jobs.put(job)
        result, error = await done
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
