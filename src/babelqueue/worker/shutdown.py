"""When a worker ends: on request, when it has been idle, or on an error that no retry can cure."""

import math
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

_START_TIME = 5.0
"""Runs that begin within this many seconds of an app's first run start together with it."""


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
        self._empty_at: dict[str, float] = {}
        """When each was last seen empty. Time in which the process stalled does not count."""
        self._since = 0.0

    def note_empty(self, queue: str, at_the_latest: float = math.inf) -> None:
        if queue not in self._empty_at:
            self._since = at_the_latest = self._clock()
        self._empty_at[queue] = min(self._clock(), at_the_latest)

    def note_work(self, queue: str) -> None:
        self._empty_at.pop(queue, None)

    def has_run_out(self) -> bool:
        if self._clock() - self._since < self.timeout:
            return False
        seen_at = list(self._empty_at.values())
        if len(seen_at) < self._queues:
            return False
        return not self.timeout or min(seen_at) - self._since >= self.timeout


class EarlyStop:
    """A `stop()` that came before an app's first run. It ends the runs that start with that one."""

    def __init__(self) -> None:
        self._is_requested = False
        self._first_run_at: float | None = None
        self._spared: WeakSet[threading.Thread] = WeakSet()
        """Threads that know of the stop, so that a later run of theirs is meant to go ahead."""

    def request(self) -> None:
        if self._first_run_at is None:
            self._is_requested = True
            self._spared.add(threading.current_thread())

    def applies(self, is_only_run: bool) -> bool:
        """For a run that is beginning on this thread."""
        is_first, now = self._first_run_at is None, time.monotonic()
        self._first_run_at = self._first_run_at or now
        thread = threading.current_thread()
        is_spared = thread in self._spared and is_only_run and not is_first
        self._spared.add(thread)
        self._is_requested &= not is_spared and now - self._first_run_at < _START_TIME
        return self._is_requested
