"""Threads for blocking calls.

`ThreadPoolExecutor`, and so `asyncio.to_thread`, refuses all work once the main thread has
returned, although a worker or a server may still be running in another.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from babelqueue.core.forks import reset_after_fork

T = TypeVar("T")

_IDLE_SECONDS = 5.0


class ThreadPool:
    """Starts a thread whenever none is free, up to `limit`. Idle ones end."""

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = name
        self._limit = limit
        self._start_afresh()
        reset_after_fork(self._start_afresh)

    def start(self, call: Callable[[], None]) -> None:
        """`call` must not raise."""
        with self._lock:
            if self._unfinished >= self._threads and self._threads < self._limit:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._calls.put(call)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self.start(partial(_run, future, function, arguments))
        return future

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = self._unfinished = 0

    def _work(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def _run(future: Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


long_calls = ThreadPool("babelqueue-long-call")
"""For calls that may block for long, so that none of them waits for another to free a thread."""
short_calls = ThreadPool("babelqueue-short-call", 32)
"""For short calls, which may come in thousands."""


async def in_thread(pool: ThreadPool, function: Callable[..., T], *arguments: Any) -> T:
    """Await `function`, which sees the caller's context variables."""
    import asyncio

    loop, context = asyncio.get_running_loop(), copy_context()
    # An error comes back as a value, since a future refuses `StopIteration`.
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver(outcome: tuple[Any, BaseException | None]) -> None:
        if not done.cancelled():
            done.set_result(outcome)

    def call() -> None:
        if done.cancelled():
            return
        try:
            outcome: tuple[Any, BaseException | None] = context.run(function, *arguments), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(deliver, outcome)

    pool.start(call)
    result, error = await done
    if error is not None:
        raise error
    return cast(T, result)
