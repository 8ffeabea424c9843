"""The state store in a SQLite file, which may be the embedded queue's, or in memory."""

import os
import time
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from sqlite3 import Connection
from typing import Self

from babelqueue.backends import Backend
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
    Put,
    Record,
    Sql,
    SqlWriting,
    StateStore,
    check_groups,
    check_scan,
    new_version,
)
from babelqueue.state.deciding import RecordMaker, decide, record_maker
from babelqueue.state.sweeping import Sweeps

Row = tuple[Key, Record, float]
"""The last is when the record expires."""

_ROWS_A_STATEMENT = 50
_SMALL_VALUE = 4096
"""Larger ones go one by one, since every cached statement keeps a copy of its last values."""

_CREATE_TABLE = STATE_TABLE.strip().removesuffix(";").split(";")
_GET_ONE = """
    SELECT value, version FROM main.state
    WHERE collection = ? AND name = ? AND partition = ? AND expires_at > ?
"""
_PUT_ONE = """
    INSERT INTO main.state (collection, name, partition, expires_at, version, value)
    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET (expires_at, version, value) = (excluded.expires_at, excluded.version, excluded.value)
    WHERE expires_at <= ? OR version = ?
"""


class Table:
    """The SQL for the rows of a store. A subclass keeps them in a table of another shape.

    The keys that it is given hold no lone surrogates.
    """

    definition = STATE_TABLE

    def record_maker(self) -> RecordMaker:
        return record_maker()

    def read(self, db: Connection, keys: Sequence[Key], now: float) -> dict[Key, Record]:
        found: dict[Key, Record] = {}
        for start in range(0, len(keys), _ROWS_A_STATEMENT):
            some = keys[start : start + _ROWS_A_STATEMENT]
            rows = db.execute(_select(len(some)), [*chain.from_iterable(some), now])
            found |= {some[at]: Record(value, version) for at, value, version in rows}
        return found

    def write(self, db: Connection, rows: Sequence[Row]) -> None:
        step = 1 if any(len(row[1].value) > _SMALL_VALUE for row in rows) else _ROWS_A_STATEMENT
        for start in range(0, len(rows), step):
            values: list[object] = []
            for key, record, expires_at in (some := rows[start : start + step]):
                values += key
                # sqlite3 binds a bytearray at once, but searches for an adapter for bytes.
                values += expires_at, bytearray(record.version), bytearray(record.value)
            db.execute(_upsert(len(some)), values)

    def delete(self, db: Connection, keys: Sequence[Key]) -> None:
        statement = "DELETE FROM state WHERE collection = ? AND name = ? AND partition = ?"
        db.executemany(statement, keys)

    def names(self, db: Connection, after: Key, limit: int) -> Iterable[tuple[str]]:
        return db.execute(
            "SELECT name FROM state WHERE collection = ? AND name > ? AND partition = ?"
            " ORDER BY name LIMIT ?",
            (*after, limit),
        )

    def sweep(self, db: Connection, now: float, limit: int) -> int:
        """Delete up to `limit` expired rows, and say how many."""
        expired = "SELECT rowid FROM state WHERE expires_at <= ? LIMIT ?"
        return db.execute(f"DELETE FROM state WHERE rowid IN ({expired})", (now, limit)).rowcount


class UnversionedTable(Table):
    """One of the queue's tables that has no column for a version. The value serves as one."""

    definition = ""

    def record_maker(self) -> RecordMaker:
        return lambda value: Record(value, value)

    def read(self, db: Connection, keys: Sequence[Key], now: float) -> dict[Key, Record]:
        values = {key: self.value_of(db, key.name, now) for key in keys}
        return {key: Record(value, value) for key, value in values.items() if value is not None}

    def value_of(self, db: Connection, name: str, now: float) -> bytes | None:
        raise NotImplementedError


class SqliteState(StateStore, SqlWriting):
    def __init__(self, database: Database, table: Table | None = None) -> None:
        self._database = database
        self._table = table or Table()
        self._prepared: Connection | None = None
        self._sweeps = Sweeps()

    @classmethod
    def from_url(cls, url: str, table: Table | None = None) -> Self:
        return cls(Options(url).database(), table)

    def now(self) -> float:
        return time.time()

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        def read(db: Connection) -> list[Record | None]:
            self._prepare(db)
            with db:
                db.execute("BEGIN")  # One snapshot, and one wait for the file's lock.
                return list(map(self._table.read(db, stored, time.time()).get, stored))

        stored = list(map(_as_stored, keys))
        return self._database.run(read) if keys else []

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        check_groups(groups)

        writes = [write for group in groups for write in group]
        ids = {write.key: _as_stored(write.key) for write in writes}
        needed = [
            ids[write.key]
            for group in groups
            for write in group
            if len(group) > 1 or write.if_version is not None or isinstance(write, Add)
        ]

        def write(db: Connection) -> list[Outcome]:
            self._prepare(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                table, now = self._table, time.time()
                if limit := self._sweeps.limit(len(writes)):
                    self._sweeps.note(table.sweep(db, now, limit), limit)
                records = table.read(db, needed, now)
                outcomes, applied = decide(groups, ids, records, table.record_maker())
                table.delete(db, [key for key in applied if key not in records])
                table.write(
                    db,
                    [
                        (key, records[key], now + write.ttl)
                        for key, write in applied.items()
                        if not isinstance(write, Delete)
                    ],
                )
                return outcomes

        return self._database.run(write, writes=True, durable=durable) if groups else []

    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        check_scan(partition, limit)

        def list_names(db: Connection) -> list[str]:
            self._prepare(db)
            after = _as_stored(Key(collection, cursor, partition))
            return [row[0] for row in self._table.names(db, after, limit)]

        return self._page(collection, partition, self._database.run(list_names), limit)

    def is_on(self, backend: Backend) -> bool:
        path = self._database.path
        return any(
            each is self._database or (isinstance(each, Database) and path and each.path == path)
            for each in backend.arguments
        )

    def sql_to_prepare(self) -> list[Sql]:
        return [(each, ()) for each in _CREATE_TABLE]

    def sql_to_get(self, key: Key) -> Sql:
        return _GET_ONE, (*_as_stored(key), time.time())

    def sql_to_put(self, puts: Sequence[Put]) -> list[Sql]:
        now = time.time()
        rows = [(*_as_stored(p.key), now + p.ttl, new_version(), p.value) for p in puts]
        return [(_PUT_ONE, (*row, now, p.if_version)) for row, p in zip(rows, puts, strict=True)]

    def exists(self) -> bool:
        return bool(self._database.path and os.path.exists(self._database.path))

    def close(self) -> None:
        self._database.close()

    def _prepare(self, db: Connection) -> None:
        # Once for each connection, because a new connection may be to a new file.
        if db is not self._prepared:
            db.executescript(self._table.definition)
            self._prepared = db


def _as_stored(key: Key) -> Key:
    collection, name, partition = key
    if name.isascii() and partition.isascii():
        return key
    return Key(collection, well_formed(name), well_formed(partition))


@cache
def _select(count: int) -> str:
    return f"""
        SELECT column1, value, version
        FROM (VALUES {",".join(f"({at}, ?, ?, ?)" for at in range(count))}) CROSS JOIN state
        WHERE collection = column2 AND name = column3 AND partition = column4 AND expires_at > ?
    """


@cache
def _upsert(count: int) -> str:
    return f"""
        INSERT INTO state (collection, name, partition, expires_at, version, value)
        VALUES {",".join(["(?, ?, ?, ?, ?, ?)"] * count)} ON CONFLICT DO UPDATE
        SET (expires_at, version, value) = (excluded.expires_at, excluded.version, excluded.value)
    """
