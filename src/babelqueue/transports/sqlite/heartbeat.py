"""A consumer's row in `workers`, which tells operators who holds what, and who has stopped."""

import time
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import LEASED
from babelqueue.transports.sql.holder import HOLDER_SHIFT, Holder, heartbeat_interval, process_name

_SEEN_IN_THE_FUTURE = """
    UPDATE workers SET stale_at = stale_at - seen_at + :now, seen_at = :now
    WHERE queue = :queue AND seen_at > :now RETURNING stale_at, queue, id
"""
_SHORTEN_LEASES = f"""
    UPDATE messages SET rank = ?1
    WHERE queue = ?2 AND state = {LEASED} AND rank > ?1 AND lease >> {HOLDER_SHIFT} = ?3
"""


class Heartbeat(Holder):
    def __init__(self, queue: str, lease: float) -> None:
        super().__init__(queue)
        self._lease = lease
        self._started_at = time.time()
        self._due_at = 0.0
        self.is_written = False

    def due_in(self) -> float:
        """Seconds until the next write is due."""
        return self._due_at - time.monotonic()

    def write(self, connection: Connection) -> None:
        now, name = time.time(), process_name()
        # After the clock is set back, a dead worker's leases would last that much longer.
        ahead = connection.execute(_SEEN_IN_THE_FUTURE, {"queue": self.queue, "now": now})
        connection.executemany(_SHORTEN_LEASES, ahead.fetchall())
        connection.execute(
            "REPLACE INTO workers VALUES (?, ?, ?, ?, ?, ?)",
            (self.id, self.queue, name, self._started_at, now, now + self._lease),
        )
        self._due_at = time.monotonic() + heartbeat_interval(self._lease)
        self.is_written = True

    def remove(self, connection: Connection) -> None:
        connection.execute("DELETE FROM workers WHERE id = ?", (self.id,))
