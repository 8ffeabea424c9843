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
"""A slow read stays fresh, and is waited for, this many times as long as it took."""
_WAIT_BEFORE_OLD_VALUE = 0.15
_OLD_VALUE_USABLE_FOR = 10.0
_REPEAT_STUCK_READ_AFTER = 10.0
_MAX_RUNNING = 32
_MAX_READS = 100


class Read(Generic[T]):
    """One call of a function, on a thread of its own."""

    def __init__(self, previous: "Read[T] | None") -> None:
        self.began = time.monotonic()
        self.took = 0.0
        self.ended = threading.Event()
        self.error: BabelQueueError | None = None
        self._value: T
        self._previous = previous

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
        """Raises the read's error, or `TransportError` if it is taking too long."""
        previous = self._previous
        if previous and not self._has_ended_within(_WAIT_BEFORE_OLD_VALUE):
            patience = max(patience, _SLOW_READ_FACTOR * previous.took)
            if time.monotonic() - self.began < patience:
                return previous.value()
        if not self._has_ended_within(patience):
            raise TransportError(f"no answer for {time.monotonic() - self.began:.0f} seconds")
        if self.error:
            raise self.error.with_traceback(None)
        return self._value

    def is_usable(self, fresh_for: float) -> bool:
        age = time.monotonic() - self.began
        if not self.ended.is_set():
            return age < _REPEAT_STUCK_READ_AFTER
        if self.error:
            return age - self.took < FRESH_FOR
        return fresh_for > 0 and age - self.took < max(fresh_for, _SLOW_READ_FACTOR * self.took)

    def has_value(self) -> bool:
        return self.ended.is_set() and not self.error

    def _has_ended_within(self, seconds: float) -> bool:
        return self.ended.wait(max(self.began + seconds - time.monotonic(), 0))


class Cache:
    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self._reset)

    def read(self, key: Hashable, load: Callable[[], T], fresh_for: float = FRESH_FOR) -> Read[T]:
        """Starts `load` unless a fresh or running read has the same key. It does not wait."""
        with self._lock:
            last = self._reads.pop(key, None)
            read = (
                last if last and last.is_usable(fresh_for) else self._start(load, last, fresh_for)
            )
            self._reads[key] = read
            if len(self._reads) > _MAX_READS:
                del self._reads[next(iter(self._reads))]
            return read

    def last_value(self, key: Hashable) -> Any:
        with self._lock:
            last = self._reads.get(key)
        return last.value() if last and last.has_value() else None

    def clear(self) -> None:
        with self._lock:
            self._reads.clear()

    def _start(self, load: Callable[[], T], last: Read[T] | None, fresh_for: float) -> Read[T]:
        if not (last and last.has_value() and last.is_usable(fresh_for + _OLD_VALUE_USABLE_FOR)):
            last = None
        read, running = Read(last), self._running

        def run() -> None:
            read.run(load)
            running.release()

        if running.acquire(blocking=False):
            threading.Thread(target=run, name="babelqueue-dashboard-read", daemon=True).start()
        else:
            read.run(_refuse)
        return read

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._reads: dict[Hashable, Read[Any]] = {}
        self._running = threading.Semaphore(_MAX_RUNNING)


def _refuse() -> Any:
    raise TransportError(f"{_MAX_RUNNING} earlier reads are still waiting for an answer")
