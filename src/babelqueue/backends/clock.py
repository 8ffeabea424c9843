"""A server's time, without a round trip for each reading."""

import time
from collections.abc import Callable


class ServerClock:
    """Threads may share one. They can only cause an extra round trip."""

    def __init__(self, trusted_for: float, first_asks: int = 1) -> None:
        self._trusted_for = trusted_for
        self._asks = first_asks
        """The first call may have to connect, which makes its answer imprecise."""
        self._offset = time.time() - time.monotonic()
        self._asked_at = 0.0
        """By the wall clock, which unlike the monotonic one runs while a machine is suspended."""

    def now(self, ask: Callable[[], float]) -> float:
        """`ask` reads the server's clock, and is called only if the last answer is too old."""
        if not 0 <= (wall_time := time.time()) - self._asked_at < self._trusted_for:
            for _ in range(self._asks):
                sent_at, theirs, answered_at = time.monotonic(), ask(), time.monotonic()
                # The server read its clock during the call, which bounds the offset on both sides.
                self._offset = min(max(self._offset, theirs - answered_at), theirs - sent_at)
            self._asks, self._asked_at = 1, wall_time
        return time.monotonic() + self._offset
