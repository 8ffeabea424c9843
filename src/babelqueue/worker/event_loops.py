"""Runs calls on an event loop, and awaitables for threads."""

import asyncio
import contextlib
import contextvars
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

from babelqueue.core.context import Call
from babelqueue.core.messages import Settlement
from babelqueue.core.signatures import is_unfinished
from babelqueue.core.threads import ThreadPool, in_thread
from babelqueue.worker.dispatch import Dispatcher

T = TypeVar("T")


def run_call(
    dispatcher: Dispatcher, call: Call, threads: ThreadPool, is_abandoned: Callable[[], bool]
) -> Awaitable[Settlement]:
    """A plain handler runs in a thread with all its middleware, as it does in a plain app."""
    if call.route.is_async:
        return _in_own_context(dispatcher.run_async(call, is_abandoned))
    return in_thread(threads, dispatcher.run, call, partial(wait_on, asyncio.get_running_loop()))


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


def wait_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[Any]) -> Any:
    """Block this thread until `awaitable` has finished on another thread's loop."""
    result, error = asyncio.run_coroutine_threadsafe(outcome_of(awaitable), loop).result()
    if error is not None:
        raise error
    return result


async def outcome_of(result: Any) -> tuple[Any, BaseException | None]:
    """An error comes back as a value, since futures mistreat `SystemExit` and `StopIteration`."""
    try:
        while is_unfinished(result):
            result = await result
    except BaseException as error:
        return None, error
    return result, None


class BackgroundLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        threading.Thread(target=self._run, name="babelqueue-loop", daemon=True).start()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        run_to_the_end(self._closed.wait(), lambda: self.loop)


@types.coroutine
def _in_own_context(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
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
