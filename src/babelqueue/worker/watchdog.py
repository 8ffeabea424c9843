"""Handler timeouts. A coroutine is cancelled; a thread cannot be, so its worker must end."""

import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from babelqueue.exceptions import HandlerTimeoutError
from babelqueue.transports.messages import Delivery, Settlement

CANCELLATION_GRACE = 2.0
"""A coroutine that is still running this long after its timeout has blocked, or ignored it."""
_LOOK_EVERY = 0.05


class LaneRetired(BaseException):
    """Ends a lane whose handler came back after its message had been failed."""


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

    def __init__(self, on_stuck: Callable[[Settlement], None]) -> None:
        self._on_stuck = on_stuck
        self._watched: dict[Delivery, tuple[float, Callable[[], Settlement]]] = {}
        self._unstarted = threading.Lock()
        self._closed = threading.Event()

    def watch(self, delivery: Delivery, seconds: float, fail: Callable[[], Settlement]) -> None:
        self._watched[delivery] = time.monotonic() + seconds, fail
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name="babelqueue-watchdog", daemon=True).start()

    def extend(self, delivery: Delivery, seconds: float) -> float:
        """Move its deadline, and return the time that was left until the earlier one."""
        if (watched := self._watched.pop(delivery, None)) is None:
            return 0.0
        self._watched[delivery] = watched[0] + seconds, watched[1]
        return watched[0] - time.monotonic()

    def unwatch(self, delivery: Delivery) -> None:
        # Whoever pops the entry settles the message: the lane or the watchdog, never both.
        if self._watched.pop(delivery, None) is None:
            raise LaneRetired

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_LOOK_EVERY):
            now = time.monotonic()
            for key, (deadline, fail) in self._watched.copy().items():
                if deadline <= now and self._watched.pop(key, None) is not None:
                    self._on_stuck(fail())
