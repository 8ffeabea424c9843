"""A semaphore for the pool."""

import threading
from collections import deque


class Permits:
    """Unlike `threading.Semaphore`, it serves waiters in order and is cheap when there are none.

    Each waiter makes its own lock, so it still works if gevent patches the process later.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._waiters: deque[threading.Lock] = deque()

    def acquire(self, timeout: float) -> bool:
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            turn = threading.Lock()
            turn.acquire()
            self._waiters.append(turn)
        try:
            return turn.acquire(timeout=timeout) or not self._stop_waiting(turn)
        except BaseException:
            if not self._stop_waiting(turn):
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().release()
            else:
                self._free += 1

    def _stop_waiting(self, turn: threading.Lock) -> bool:
        """False if the waiter has just been given a permit."""
        with self._lock:
            if is_waiting := turn in self._waiters:
                self._waiters.remove(turn)
            return is_waiting
