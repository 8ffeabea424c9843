"""Keeps messages that are released again and again from starving the rest of their queue.

A message that was released with a delay returns to its old place, at the front. With enough of
them, as for an unknown URN, a consumer would never get further. So while a consumer releases many,
messages whose delay has ended get only half of its turns.
"""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import READY
from babelqueue.core.messages import Action, Settlement
from babelqueue.transports.sqlite import timers

_MANY_RELEASES = 100
_RESET_AFTER = 2.0
"""After this many seconds without a delayed release, the count starts again."""
_COUNT_READY = f"""
    SELECT count(*) FROM (SELECT 1 FROM messages WHERE queue = ? AND state = {READY} LIMIT ?)
"""


class DueShare:
    def __init__(self) -> None:
        self._releases = 0
        self._reset_at = 0.0
        self._turns = 0.0

    def note_settlements(self, batch: Sequence[Settlement]) -> None:
        if count := sum([each.action is Action.RELEASE for each in batch if each.delay]):
            self._releases += count
            self._reset_at = time.monotonic() + _RESET_AFTER

    def note_claim(self, count: int) -> None:
        self._turns = self._turns % 1 + count / 2

    def allowance(self, connection: Connection, queue: str, limit: int) -> int:
        """How many due messages a claim may make ready. Always enough to fill its `limit`."""
        if time.monotonic() >= self._reset_at:
            self._releases = 0
        if self._releases < _MANY_RELEASES:
            return timers.STEP
        (ready,) = connection.execute(_COUNT_READY, (queue, limit)).fetchone()
        return max(int(self._turns), limit - int(ready))
