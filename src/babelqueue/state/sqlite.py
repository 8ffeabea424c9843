"""The state store in a SQLite file, which may be the embedded queue's, or in memory."""

import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Self

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.options import Options
from babelqueue.backends.sqlite.schema import STATE_TABLE
from babelqueue.envelope.text import well_formed
from babelqueue.state.base import (
    Add,
    Delete,
    Group,
    Key,
    Outcome,
    Page,
    Record,
    StateStore,
    check_groups,
    check_scan,
    is_allowed,
    new_version,
    value_after,
)

_SWEEP_EVERY = 1.0
"""Seconds between two searches for expired rows, unless the last one left some behind."""
_LEAST_SWEPT = 100


class Table:
    """The SQL for the rows of a store. A subclass keeps them in a table of another shape."""

    definition = STATE_TABLE

    def read(self, db: Connection, key: Key, now: float) -> Record | None:
        row = db.execute(
            "SELECT value, version FROM state"
            " WHERE collection = ? AND partition = ? AND name = ? AND expires_at > ?",
            (*_columns(key), now),
        ).fetchone()
        return Record(*row) if row else None

    def write(self, db: Connection, key: Key, value: bytes, expires_at: float) -> Record:
        version = new_version()
        db.execute(
            "INSERT INTO state VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET (expires_at, version, value) = (excluded.expires_at, excluded.version,"
            " excluded.value)",
            (*_columns(key), expires_at, version, value),
        )
        return Record(value, version)

    def delete(self, db: Connection, key: Key) -> None:
        statement = "DELETE FROM state WHERE collection = ? AND partition = ? AND name = ?"
        db.execute(statement, _columns(key))

    def names(self, db: Connection, after: Key, limit: int) -> Iterable[tuple[str]]:
        return db.execute(
            "SELECT name FROM state WHERE collection = ? AND partition = ? AND name > ?"
            " ORDER BY name LIMIT ?",
            (*_columns(after), limit),
        )

    def sweep(self, db: Connection, now: float, limit: int) -> int:
        """Delete up to `limit` expired rows, and say how many."""
        expired = "SELECT rowid FROM state WHERE expires_at <= ? LIMIT ?"
        return db.execute(f"DELETE FROM state WHERE rowid IN ({expired})", (now, limit)).rowcount


class SqliteState(StateStore):
    def __init__(self, database: Database, table: Table | None = None) -> None:
        self._database = database
        self._table = table or Table()
        self._prepared: Connection | None = None
        self._sweep_at = 0.0

    @classmethod
    def from_url(cls, url: str, table: Table | None = None) -> Self:
        return cls(Options(url).database(), table)

    def now(self) -> float:
        return time.time()

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        def read(db: Connection) -> list[Record | None]:
            self._prepare(db)
            now = time.time()
            with db:
                db.execute("BEGIN")  # Takes the file's lock once, and not for each key.
                return [self._table.read(db, key, now) for key in keys]

        return self._database.run(read) if keys else []

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        check_groups(groups)

        def write(db: Connection) -> list[Outcome]:
            self._prepare(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                now = time.time()
                self._sweep(db, now, groups)
                return [self._apply(db, group, now) for group in groups]

        return self._database.run(write, writes=True, durable=durable) if groups else []

    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        check_scan(partition, limit)

        def list_names(db: Connection) -> list[str]:
            self._prepare(db)
            return [
                row[0] for row in self._table.names(db, Key(collection, cursor, partition), limit)
            ]

        return self._page(collection, partition, self._database.run(list_names), limit)

    def close(self) -> None:
        self._database.close()

    def _prepare(self, db: Connection) -> None:
        # Once for each connection, because a new connection may be to a new file.
        if db is not self._prepared:
            db.executescript(self._table.definition)
            self._prepared = db

    def _sweep(self, db: Connection, now: float, groups: Sequence[Group]) -> None:
        """Removes more rows than a commit adds, so the table stays bounded without `maintain`."""
        if time.monotonic() >= self._sweep_at:
            limit = _LEAST_SWEPT + 2 * sum(map(len, groups))
            if self._table.sweep(db, now, limit) < limit:
                self._sweep_at = time.monotonic() + _SWEEP_EVERY

    def _apply(self, db: Connection, group: Group, now: float) -> Outcome:
        table = self._table
        values = []
        for write in group:
            is_blind = write.if_version is None and not isinstance(write, Add)
            found = None if is_blind else table.read(db, write.key, now)
            if not is_allowed(write, found):
                return Outcome(False, [table.read(db, each.key, now) for each in group])
            values.append(b"" if isinstance(write, Delete) else value_after(write, found))
        records: list[Record | None] = []
        for write, value in zip(group, values, strict=True):
            if isinstance(write, Delete):
                table.delete(db, write.key)
                records.append(None)
            else:
                records.append(table.write(db, write.key, value, now + write.ttl))
        return Outcome(True, records)


def _columns(key: Key) -> tuple[str, str, str]:
    return key.collection, well_formed(key.partition), well_formed(key.name)
