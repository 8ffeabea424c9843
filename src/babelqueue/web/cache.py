"""Shares each read of the broker among all open tabs, and never lets a page hang on one."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError, TransportError

log = logging.getLogger("babelqueue.web")

T = TypeVar("T")

FRESH_FOR = 2.0
PATIENCE = 2.0
"""Seconds after which a read that has not ended is reported as silence."""
_SLOW_READ_FACTOR = 4
_LONGEST_ALLOWANCE = 15.0
_WAIT_BEFORE_OLD_VALUE = 0.15
_FILL_IN_WITHIN = 5.0
_OLD_VALUE_USABLE_FOR = 10.0
_REPEAT_STUCK_READ_AFTER = 10.0
_MAX_RUNNING = 32
_MAX_READS = 100


class Read(Generic[T]):
    """One call of a function, on a thread of its own."""

    def __init__(self, previous: "Read[T] | None", follows_failure: bool) -> None:
        self.began = time.monotonic()
        self.took = 0.0
        self.ended = threading.Event()
        self.error: BabelQueueError | None = None
        self._value: T
        self._previous = previous
        self._follows_failure = follows_failure

    @property
    def allowance(self) -> float:
        """For how long a slow read stays fresh, and for how long the next is waited for."""
        return min(_SLOW_READ_FACTOR * self.took, _LONGEST_ALLOWANCE)

    def run(self, load: Callable[[], T]) -> None:
        try:
            self._value = load()
        except BabelQueueError as error:
            self.error = error
        except Exception as error:
            log.exception("a read for the dashboard failed")
            self.error = BabelQueueError(f"{type(error).__name__}; the server's log has details")
        self.took = time.monotonic() - self.began
        self.ended.set()
        self._previous = None

    def value(self, patience: float = PATIENCE) -> T:
        """Raises the read's error, or `TransportError` if it is taking too long.

        A slow read gives the value before it meanwhile, unless the caller has extra patience.
        """
        previous = self._previous if patience <= PATIENCE else None
        if previous and not self._has_ended_within(_WAIT_BEFORE_OLD_VALUE):
            patience = max(patience, previous.allowance)
            if time.monotonic() - self.began < patience:
                return previous.value()
        if not self._has_ended_within(patience):
            raise TransportError(f"no answer for {time.monotonic() - self.began:.0f} seconds")
        if self.error:
            raise self.error.with_traceback(None)
        return self._value

    def value_if_ready(self) -> T | None:
        """None for the first seconds of a slow first read, which a page can fill in later."""
        is_new = time.monotonic() - self.began < _FILL_IN_WITHIN
        is_first = not (self._previous or self._follows_failure)
        if is_new and is_first and not self._has_ended_within(_WAIT_BEFORE_OLD_VALUE):
            return None
        return self.value()

    def known_value(self) -> T | None:
        """Its value or the one before, if there is either. It does not wait."""
        read = self if self.has_value() else self._previous
        return read._value if read else None

    def is_usable(self, fresh_for: float) -> bool:
        age = time.monotonic() - self.began
        if not self.ended.is_set():
            return age < _REPEAT_STUCK_READ_AFTER
        if self.error:
            return age - self.took < FRESH_FOR
        return fresh_for > 0 and age - self.took < max(fresh_for, self.allowance)

    def has_value(self) -> bool:
        return self.ended.is_set() and not self.error

    def _has_ended_within(self, seconds: float) -> bool:
        return self.ended.wait(max(self.began + seconds - time.monotonic(), 0))


class Cache:
    _reads: dict[Hashable, Read[Any]]

    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self._reset)

    def read(self, key: Hashable, load: Callable[[], T], fresh_for: float = FRESH_FOR) -> Read[T]:
        """Starts `load` unless a fresh or running read has the same key. It does not wait."""
        return self.update(key, lambda last: load(), fresh_for)

    def update(self, key: Hashable, load: Callable[[T | None], T], fresh_for: float) -> Read[T]:
        """As `read`, but `load` is given the key's last value, if there is one."""
        with self._lock:
            read: Read[T] | None = self._reads.pop(key, None)
            if not (read and read.is_usable(fresh_for)):
                read = self._start(key, load, read)
            self._reads[key] = read
            if len(self._reads) > _MAX_READS:
                del self._reads[next(iter(self._reads))]
            return read

    def clear(self) -> None:
        with self._lock:
            self._reads = {}

    def _start(self, key: Hashable, load: Callable[[T | None], T], last: Read[T] | None) -> Read[T]:
        if has_failed := bool(last and not last.has_value()):
            last = None
        is_recent = last and last.is_usable(last.allowance + _OLD_VALUE_USABLE_FOR)
        read = Read(last if is_recent else None, has_failed)
        reads, running = self._reads, self._running

        def run() -> None:
            read.run(lambda: load(last.value() if last else None))
            running.release()
            # It may have been repeated as stuck, and yet be the first to have an answer.
            with self._lock:
                if read.has_value() and key in reads and not reads[key].ended.is_set():
                    reads[key] = read

        if running.acquire(blocking=False):
            threading.Thread(target=run, name="babelqueue-dashboard-read", daemon=True).start()
        else:
            read.run(_refuse)
        return read

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._reads = {}
        self._running = threading.Semaphore(_MAX_RUNNING)


def _refuse() -> Any:
    raise TransportError(f"{_MAX_RUNNING} earlier reads are still waiting for an answer")
