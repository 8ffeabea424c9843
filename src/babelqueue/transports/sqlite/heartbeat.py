"""A consumer's row in `workers`, which tells operators who holds what, and who has stopped."""

import itertools
import os
import socket
import time
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import HOLDER_SHIFT, LEASED

MAX_INTERVAL = 10.0

_SEEN_IN_THE_FUTURE = """
    UPDATE workers SET stale_at = stale_at - seen_at + :now, seen_at = :now
    WHERE queue = :queue AND seen_at > :now RETURNING stale_at, queue, id
"""
_SHORTEN_LEASES = f"""
    UPDATE messages SET rank = ?1
    WHERE queue = ?2 AND state = {LEASED} AND rank > ?1 AND lease >> {HOLDER_SHIFT} = ?3
"""


class Heartbeat:
    def __init__(self, queue: str, lease: float) -> None:
        self._id = int.from_bytes(os.urandom(5)) >> 1
        self._queue = queue
        self._lease = lease
        self._started_at = time.time()
        self._reservations = itertools.count()
        self._due_at = 0.0
        self.is_written = False

    def due_in(self) -> float:
        """Seconds until the next write is due."""
        return self._due_at - time.monotonic()

    def next_lease(self) -> int:
        return self._id << HOLDER_SHIFT | next(self._reservations) % (1 << HOLDER_SHIFT)

    def write(self, connection: Connection) -> None:
        now, name = time.time(), f"{socket.gethostname()}:{os.getpid()}"
        # After the clock is set back, a dead worker's leases would last that much longer.
        ahead = connection.execute(_SEEN_IN_THE_FUTURE, {"queue": self._queue, "now": now})
        connection.executemany(_SHORTEN_LEASES, ahead.fetchall())
        connection.execute(
            "REPLACE INTO workers VALUES (?, ?, ?, ?, ?, ?)",
            (self._id, self._queue, name, self._started_at, now, now + self._lease),
        )
        self._due_at = time.monotonic() + min(self._lease / 3, MAX_INTERVAL)
        self.is_written = True

    def remove(self, connection: Connection) -> None:
        connection.execute("DELETE FROM workers WHERE id = ?", (self._id,))
