"""The half of the embedded queue's `Storage` that deals with single messages and workers."""

import os
import time
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import Any

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.schema import DELAYED, HOLDER_SHIFT
from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, TransportError
from babelqueue.transports.sqlite import timers
from babelqueue.transports.sqlite.admin import STATE_NAME
from babelqueue.transports.sqlite.inserting import decode_headers, to_json
from babelqueue.transports.storage import STATES, Storage, StoredMessage, WorkerInfo

_STATE = f"iif({timers.PAST_ITS_TTL}, 'expired', {STATE_NAME})"
_SELECT = f"""
    SELECT seq, queue, {_STATE}, rank, priority, last_error, enqueued_at, expires_at, died_at,
           (SELECT name FROM workers WHERE id = lease >> {HOLDER_SHIFT}), headers, body
    FROM messages
"""
_END_NEXT_DELAY = f"""
    UPDATE messages SET rank = 0 WHERE seq = (
        SELECT seq FROM messages WHERE queue IN (SELECT value FROM json_each(?))
        AND state = {DELAYED} ORDER BY rank, seq LIMIT 1)
"""


class Inspection(Storage):
    def __init__(self, database: Database) -> None:
        self._database = database
        self.is_in_memory = database.path is None

    def check_exists(self) -> None:
        if (path := self._database.path) and not os.path.exists(path):
            raise TransportError(f"there is no queue file {path}")

    def queues(self) -> list[str]:
        def names(connection: Connection) -> Iterator[str]:
            name, query = "", "SELECT min(queue) FROM messages WHERE queue > ?"
            while name := connection.execute(query, (name,)).fetchone()[0]:
                yield name

        return self._database.read(lambda connection: list(names(connection)))

    def messages(
        self, queue: str, state: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[StoredMessage]:
        if state is not None and state not in STATES:
            raise ConfigurationError(f"state must be one of {', '.join(STATES)}, not {state!r}")
        if type(limit) is not int or limit < 1:
            raise ConfigurationError(f"limit must be a whole number from 1 up, not {limit!r}")
        # Along the table, so that reading every page costs one pass and not one sort a page.
        clause = f"""
            NOT INDEXED WHERE seq > :after AND queue = :queue
            AND (:state IS NULL OR {_STATE} = :state) ORDER BY seq LIMIT :limit
        """
        arguments = {"queue": queue, "state": state, "after": after, "limit": limit}
        return self._database.read(lambda connection: list(_select(connection, clause, arguments)))

    def inspect(self, queue: str, id: str) -> StoredMessage:
        return self._database.read(lambda connection: _find(connection, queue, id))

    def delete(self, queue: str, id: str) -> None:
        def delete(connection: Connection) -> int:
            gone = connection.execute(
                "DELETE FROM messages WHERE seq = ? AND enqueued_at = ? RETURNING queue, key",
                (found.position, found.enqueued_at),
            ).fetchall()
            for home, key in gone:
                timers.unblock(connection, home, [key])
            return len(gone)

        # The search may be long, so it is done without the write lock.
        found = self.inspect(queue, id)
        if not self._database.write(delete):
            raise _not_found(queue, id)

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


def _find(connection: Connection, queue: str, id: str) -> StoredMessage:
    # An index of random ids would halve the speed of publishing, so these are searched for.
    id = well_formed(id)
    arguments = {"queue": queue, "id": id, "written": to_json(id).encode()}
    for clause in ("own_id = :id", "instr(body, :written)"):
        for message in _select(connection, f"WHERE queue = :queue AND {clause}", arguments):
            if message.id == id:
                return message
    raise _not_found(queue, id)


def _not_found(queue: str, id: str) -> MessageNotFoundError:
    return MessageNotFoundError(f"{queue!r} has no message with the id {id!r}")


def _select(
    connection: Connection, clause: str, arguments: dict[str, Any]
) -> Iterator[StoredMessage]:
    rows = connection.execute(f"{_SELECT} {clause}", arguments | {"now": time.time()})
    for seq, queue, state, rank, priority, error, enqueued, expires, died, *rest in rows:
        holder, headers, body = rest
        summary = summarize(body)
        yield StoredMessage(
            position=seq,
            id=summary.id,
            urn=summary.urn,
            queue=queue,
            state=state,
            attempts=summary.attempts or 0,
            priority=priority,
            last_error=error,
            enqueued_at=enqueued,
            due_at=rank if state == "delayed" else None,
            expires_at=rank if state == "expired" and expires is None else expires,
            died_at=died,
            leased_until=rank if state == "in_flight" else None,
            holder=holder,
            headers=dict(decode_headers(headers)),
            body=body,
        )
