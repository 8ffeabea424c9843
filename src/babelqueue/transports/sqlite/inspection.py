"""The half of the embedded queue's `Storage` that deals with single messages and workers."""

import os
import time
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import Any

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.schema import DELAYED
from babelqueue.envelope.text import well_formed
from babelqueue.transports.sql.columns import to_json
from babelqueue.transports.sql.holder import HOLDER_SHIFT
from babelqueue.transports.sql.refusals import not_found
from babelqueue.transports.sql.storage import SqlStorage, check_page, stored_message
from babelqueue.transports.sqlite import timers
from babelqueue.transports.sqlite.admin import STATE_NAME
from babelqueue.transports.storage import NoQueueError, StoredMessage, WorkerInfo

STATE = f"iif({timers.PAST_ITS_TTL}, 'expired', {STATE_NAME})"
HOLDER = f"(SELECT name FROM workers WHERE id = lease >> {HOLDER_SHIFT})"
_SELECT = f"""
    SELECT seq, queue, {STATE}, rank, priority, last_error, enqueued_at, expires_at, died_at,
           {HOLDER}, headers, body
    FROM messages
"""
_END_NEXT_DELAY = f"""
    UPDATE messages SET rank = 0 WHERE seq = (
        SELECT seq FROM messages WHERE queue IN (SELECT value FROM json_each(?))
        AND state = {DELAYED} ORDER BY rank, seq LIMIT 1)
"""


class Inspection(SqlStorage):
    def __init__(self, database: Database) -> None:
        self._database = database
        self.is_in_memory = database.path is None

    def check_exists(self) -> None:
        if (path := self._database.path) and not os.path.exists(path):
            raise NoQueueError(f"there is no queue file {path}")

    def queues(self) -> list[str]:
        def names(connection: Connection) -> Iterator[str]:
            name, query = "", "SELECT min(queue) FROM messages WHERE queue > ?"
            while name := connection.execute(query, (name,)).fetchone()[0]:
                yield name

        return self._database.read(lambda connection: list(names(connection)))

    def messages(
        self, queue: str, state: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[StoredMessage]:
        check_page(state, limit)
        # Along the table, so that reading every page costs one pass and not one sort a page.
        clause = f"""
            NOT INDEXED WHERE seq > :after AND queue = :queue
            AND (:state IS NULL OR {STATE} = :state) ORDER BY seq LIMIT :limit
        """
        arguments = {"queue": queue, "state": state, "after": after, "limit": limit}
        return self._database.read(lambda connection: list(_select(connection, clause, arguments)))

    def inspect(self, queue: str, id: str) -> StoredMessage:
        return self._database.read(lambda connection: _find(connection, queue, id))

    def delete(self, queue: str, id: str) -> None:
        # The search may be long, so it is done without the write lock.
        found = self.inspect(queue, id)
        if not self._database.write(lambda db: delete_row(db, found.position, found.enqueued_at)):
            raise not_found(queue, id)

    def end_next_delay(self, queues: Sequence[str]) -> bool:
        names = (to_json(list(queues)),)
        return bool(self._database.write(lambda db: db.execute(_END_NEXT_DELAY, names).rowcount))

    def workers(self) -> list[WorkerInfo]:
        query = "SELECT name, queue, started_at, seen_at, stale_at FROM workers ORDER BY started_at"
        rows = self._database.read(lambda connection: connection.execute(query).fetchall())
        return [
            WorkerInfo(name, queue, started, seen, stale > time.time())
            for name, queue, started, seen, stale in rows
        ]


def delete_row(connection: Connection, seq: int, enqueued_at: float) -> bool:
    statement = "DELETE FROM messages WHERE seq = ? AND enqueued_at = ? RETURNING queue, key"
    gone = connection.execute(statement, (seq, enqueued_at)).fetchall()
    for queue, key in gone:
        timers.unblock(connection, queue, [key])
    return bool(gone)


def _find(connection: Connection, queue: str, id: str) -> StoredMessage:
    # An index of random ids would halve the speed of publishing, so these are searched for.
    id = well_formed(id)
    arguments = {"queue": queue, "id": id, "written": to_json(id).encode()}
    for clause in ("own_id = :id", "instr(body, :written)"):
        for message in _select(connection, f"WHERE queue = :queue AND {clause}", arguments):
            if message.id == id:
                return message
    raise not_found(queue, id)


def _select(
    connection: Connection, clause: str, arguments: dict[str, Any]
) -> Iterator[StoredMessage]:
    rows = connection.execute(f"{_SELECT} {clause}", arguments | {"now": time.time()})
    return map(stored_message, rows)
