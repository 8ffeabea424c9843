"""What operators ask of the embedded queue, as they do of any broker."""

import os
import time
from sqlite3 import Connection

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.schema import BEHIND, DELAYED, EXPIRED, FINISHED, LEASED, READY
from babelqueue.core.validation import check_queue_name
from babelqueue.transports.admin import Admin, Counts, Resource, Scan
from babelqueue.transports.sqlite.scan import SqliteScan, purge
from babelqueue.transports.sqlite.timers import PAST_ITS_TTL

STATE_NAME = f"""
    CASE WHEN state = {LEASED} THEN 'in_flight'
         WHEN state = {EXPIRED} THEN 'expired'
         WHEN state = {FINISHED} THEN 'finished'
         WHEN state = {READY} OR rank <= :now THEN 'ready'
         ELSE 'delayed' END
"""
"""A row's state as users know it, if its time to live is left aside."""

_LATE = f"""
    SELECT {STATE_NAME}, count(*) FROM messages INDEXED BY by_expiry
    WHERE queue = :queue AND {PAST_ITS_TTL} GROUP BY 1
"""
_RANGES = [
    f"state = {READY}",
    f"state IN ({DELAYED}, {BEHIND}) AND rank <= :now",
    f"state IN ({DELAYED}, {BEHIND}) AND rank > :now",
    f"state = {LEASED}",
    f"state = {EXPIRED}",
]
_WAITING_SINCE = f"""
    SELECT max(enqueued_at, coalesce(due_at, 0), iif(state = {READY}, 0, rank))
    FROM messages WHERE seq = ?
"""


class SqliteAdmin(Admin):
    def __init__(self, database: Database) -> None:
        self._database = database

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        """The file must be ours before an application adds tables of its own to it."""
        if not (path := self._database.path):
            return []
        existed = os.path.exists(path)
        if not dry_run:
            self._database.run(lambda connection: None)
        return [Resource("file", path, existed)]

    def count(self, queue: str) -> Counts:
        return self._database.read(lambda connection: _count(connection, queue))

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        return SqliteScan(self._database, check_queue_name(queue))

    def purge(self, queue: str) -> int:
        return purge(self._database, check_queue_name(queue))


def _count(connection: Connection, queue: str) -> Counts:
    now = time.time()
    arguments = {"queue": queue, "now": now}
    query = "SELECT count(*), min(seq) FROM messages WHERE queue = :queue AND "
    ready, due, delayed, leased, expired = (
        connection.execute(query + condition, arguments).fetchone() for condition in _RANGES
    )
    late = dict(connection.execute(_LATE, arguments).fetchall())
    if "ready" in late:  # These are slower, as they must read the rows.
        query += f"({PAST_ITS_TTL}) IS NOT TRUE AND "
        ready, due = (
            connection.execute(query + each, arguments).fetchone() for each in _RANGES[:2]
        )
    heads = [seq for _, seq in (ready, due) if seq is not None]
    since = [connection.execute(_WAITING_SINCE, (seq,)).fetchone()[0] for seq in heads]
    waiting = ready[0] + due[0]
    return Counts(
        ready=waiting,
        delayed=delayed[0] - late.get("delayed", 0),
        in_flight=leased[0],
        expired=expired[0] + sum(late.values()),
        oldest_age=max(now - min(since), 0) if waiting else None,
    )
