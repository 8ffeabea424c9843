"""Handler timeouts. A coroutine is cancelled; a thread cannot be, so its worker must end."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from babelqueue.core.messages import Settlement
from babelqueue.exceptions import HandlerTimeoutError

CANCELLATION_GRACE = 2.0
"""A coroutine that is still running this long after its timeout has blocked, or ignored it."""
_LOOK_EVERY = 0.05


class AlreadyTimedOut(BaseException):
    """Ends a thread or task whose handler came back after its message had been failed."""


def timeout_error(timeout: float) -> HandlerTimeoutError:
    return HandlerTimeoutError(f"the handler was still running after its timeout of {timeout:g} s")


async def within(remaining: float, timeout: float, running: Awaitable[Any]) -> Any:
    import asyncio

    try:
        async with asyncio.timeout(remaining) as limit:
            return await running
    except TimeoutError as error:
        if limit.expired():
            raise timeout_error(timeout) from error.__cause__  # which shows where it waited
        raise


class Watchdog:
    """Its thread starts with the first call that has a timeout."""

    def __init__(self, on_stuck: Callable[[str, Settlement], None]) -> None:
        self._on_stuck = on_stuck
        self._watched: dict[Callable[[], Settlement], tuple[float, str]] = {}
        self._unstarted = threading.Lock()
        self._closed = threading.Event()

    @contextmanager
    def watching(
        self, seconds: float, queue: str, fail: Callable[[], Settlement]
    ) -> Iterator[None]:
        """If the block takes longer, `fail` gives the settlement of its message."""
        self._watched[fail] = time.monotonic() + seconds, queue
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name="babelqueue-watchdog", daemon=True).start()
        try:
            yield
        finally:
            # Whoever pops the entry settles the message: the executor or the watchdog, never both.
            if self._watched.pop(fail, None) is None:
                raise AlreadyTimedOut

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_LOOK_EVERY):
            now = time.monotonic()
            for fail, (deadline, queue) in self._watched.copy().items():
                if deadline <= now and self._watched.pop(fail, None) is not None:
                    self._on_stuck(queue, fail())
