"""Looks at single messages and workers, which only the embedded queue can show."""

import time
from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from msgspec import Struct

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.schema import HOLDER_SHIFT
from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError
from babelqueue.transports.sqlite import clock
from babelqueue.transports.sqlite.admin import STATE_NAME
from babelqueue.transports.sqlite.inserting import decode_headers, to_json

STATES = ("ready", "delayed", "in_flight", "expired", "finished")

_STATE = f"iif({clock.PAST_ITS_TTL}, 'expired', {STATE_NAME})"
_SELECT = f"""
    SELECT seq, queue, {_STATE}, rank, priority, last_error, enqueued_at, expires_at, died_at,
           (SELECT name FROM workers WHERE id = lease >> {HOLDER_SHIFT}), headers, body
    FROM messages
"""


class StoredMessage(Struct, frozen=True, kw_only=True):
    """Times are Unix seconds."""

    position: int
    """Pass it as `after` to get the next page."""
    id: str
    urn: str
    queue: str
    state: str
    attempts: int
    priority: int
    last_error: str | None
    enqueued_at: float
    due_at: float | None
    expires_at: float | None
    died_at: float | None
    leased_until: float | None
    holder: str | None
    """The worker's host and process id."""
    headers: dict[str, str]
    body: bytes

    def __repr__(self) -> str:
        return f"<StoredMessage {self.id!r}, {self.state} on {self.queue!r}>"


class WorkerInfo(Struct, frozen=True):
    name: str
    """Its host and process id."""
    queue: str
    started_at: float
    seen_at: float
    alive: bool
    """False once it has been silent for longer than its lease."""


class Inspection:
    def __init__(self, database: Database) -> None:
        self._database = database

    def queues(self) -> list[str]:
        """Those that hold a message, dead-letter queues included."""

        def names(connection: Connection) -> Iterator[str]:
            name, query = "", "SELECT min(queue) FROM messages WHERE queue > ?"
            while name := connection.execute(query, (name,)).fetchone()[0]:
                yield name

        return self._database.read(lambda connection: list(names(connection)))

    def messages(
        self, queue: str, state: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[StoredMessage]:
        """One page, in order of arrival."""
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
        """In any state. A worker that holds the message loses its lease."""

        def delete(connection: Connection) -> int:
            gone = connection.execute(
                "DELETE FROM messages WHERE seq = ? AND enqueued_at = ? RETURNING queue, key",
                (found.position, found.enqueued_at),
            ).fetchall()
            for home, key in gone:
                clock.unblock(connection, home, [key])
            return len(gone)

        # The search may be long, so it is done without the write lock.
        found = self.inspect(queue, id)
        if not self._database.write(delete):
            raise _not_found(queue, id)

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
