"""The one thread on which a worker's jobs use the state store.

Requests that arrive during one turn are served together in the next. Nobody waits for it longer
than `PATIENCE`, so a silent store holds up only the jobs that need it.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from babelqueue.core.backoff import ErrorBackoff
from babelqueue.core.steps import Wait
from babelqueue.exceptions import BabelQueueError

log = logging.getLogger("babelqueue.jobs")

PATIENCE = 2.0
_IDLE_SECONDS = 5.0
_WARN_EVERY = 30.0


class NextTurn(Future[None]):
    """Done when the turn has ended, well or not."""

    has_succeeded = False

    def wait(self) -> None:
        with suppress(TimeoutError):
            self.result(PATIENCE)

    def as_step(self) -> Wait:
        return Wait(self.wait, self._wait_on_loop)

    async def _wait_on_loop(self) -> None:
        import asyncio

        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                await asyncio.wrap_future(self)


class StateThread:
    """It starts when it is first needed, and ends when it has been idle for a while."""

    def __init__(self, turn: Callable[[bool], float], has_jobs: Callable[[], bool]) -> None:
        """`turn` is told whether the last one failed, and returns the seconds until the next."""
        self._turn = turn
        self._has_jobs = has_jobs
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._next: NextTurn | None = None
        self._is_running = False
        self._busy_since = self._failing_since = math.inf
        self._warned_at = -math.inf

    def wake(self) -> NextTurn:
        with self._lock:
            if not self._next:
                self._next = NextTurn()
                self._next.set_running_or_notify_cancel()  # So that no waiter can cancel it.
                self._wakeup.set()
            if not self._is_running:
                threading.Thread(target=self._run, name="babelqueue-state", daemon=True).start()
                self._is_running = True
            return self._next

    def outage(self) -> float:
        """For how long the store has been failing or silent; 0 if it works."""
        return max(time.monotonic() - min(self._failing_since, self._busy_since + PATIENCE), 0)

    def _run(self) -> None:
        wait, backoff, woken_at = 0.0, ErrorBackoff(1.0), time.monotonic()
        while True:
            self._wakeup.wait(min(wait, _IDLE_SECONDS))
            with self._lock:
                self._wakeup.clear()
                turn, self._next = self._next, None
                woken_at = time.monotonic() if turn else woken_at
                is_unneeded = time.monotonic() - woken_at > _IDLE_SECONDS and not self._has_jobs()
                if not turn and (wait == math.inf or (backoff.failures and is_unneeded)):
                    self._is_running, self._failing_since = False, math.inf
                    return
            self._busy_since = time.monotonic()
            try:
                wait = self._turn(bool(backoff.failures))
                backoff.failures, self._failing_since = 0, math.inf
            except Exception as error:
                self._note_failure(error)
                wait = backoff.next_wait()
            self._busy_since = math.inf
            if turn:
                turn.has_succeeded = not backoff.failures
                turn.set_result(None)
            if backoff.failures:
                time.sleep(wait)
                wait = 0.0

    def _note_failure(self, error: Exception) -> None:
        self._failing_since = min(self._failing_since, self._busy_since)
        if time.monotonic() - self._warned_at > _WARN_EVERY:
            self._warned_at = time.monotonic()
            is_expected = isinstance(error, BabelQueueError)
            log.warning(
                "jobs that need the state store must wait: %s", error, exc_info=not is_expected
            )
