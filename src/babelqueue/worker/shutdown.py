"""When a worker ends: on request, when it has been idle, or on an error that no retry can cure."""

import math
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

_START_TIME = 5.0
"""How long a thread may take from its start to its call of `run`."""


class Shutdown:
    def __init__(
        self, timeout: float, wake: Callable[[], None], clock: Callable[[], float]
    ) -> None:
        self.timeout = timeout
        self.requested = False
        self.is_blameless = False
        """Whether the request came from outside, so that no message is to blame for a kill."""
        self.error: BaseException | None = None
        self._wake = wake
        self._clock = clock
        self._deadline = math.inf

    def request(self, timeout: float | None = None, is_blameless: bool = False) -> None:
        """Safe from any thread, and in a signal handler."""
        timeout = self.timeout if timeout is None else timeout
        self._deadline = min(self._deadline, self._clock() + timeout)
        self.is_blameless |= is_blameless
        self.requested = True
        self._wake()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.request()

    def is_overdue(self) -> bool:
        return self._clock() >= self._deadline

    def time_left(self) -> float:
        return min(max(self._deadline - self._clock(), 0), self.timeout)


class IdleTimer:
    """Runs out once every queue of a finite run has been empty for `timeout` seconds."""

    def __init__(self, timeout: float, queues: int, clock: Callable[[], float]) -> None:
        self.timeout = timeout
        self._queues = queues
        self._clock = clock
        self._empty: set[str] = set()
        self._since = 0.0

    def note_empty(self, queue: str) -> None:
        if queue not in self._empty:
            self._since = self._clock()
            self._empty.add(queue)

    def note_work(self, queue: str) -> None:
        self._empty.discard(queue)

    def has_run_out(self) -> bool:
        return len(self._empty) == self._queues and self._clock() - self._since >= self.timeout


class PendingStop:
    """Makes `stop()` reach the workers that were started but are not yet running."""

    def __init__(self) -> None:
        self._has_run = self._precedes_first_run = False
        self._starting: WeakSet[threading.Thread] = WeakSet()
        self._have_run: WeakSet[threading.Thread] = WeakSet()
        self._until = -math.inf

    def request(self) -> None:
        self._precedes_first_run = not self._has_run
        starting = WeakSet(each for each in threading.enumerate() if each not in self._have_run)
        starting -= {threading.current_thread(), threading.main_thread()}
        self._starting, self._until = starting, time.monotonic() + _START_TIME

    def applies(self, has_company: bool) -> bool:
        """For a run that begins on this thread. `has_company` says that another is under way."""
        thread = threading.current_thread()
        was_starting = thread in self._starting and thread not in self._have_run
        self._have_run.add(thread)
        self._precedes_first_run &= has_company or not self._has_run
        self._has_run = True
        return self._precedes_first_run or (was_starting and time.monotonic() < self._until)
