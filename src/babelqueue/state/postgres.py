"""The state store in PostgreSQL, in the schema that the queue may share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Self

from babelqueue.backends import Backend
from babelqueue.backends.postgres.arrays import bytea_array, integers
from babelqueue.backends.postgres.connection import Connection, Row
from babelqueue.backends.postgres.database import Database
from babelqueue.backends.postgres.options import Options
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
    Write,
    check_groups,
    check_scan,
)
from babelqueue.state.deciding import decide, record_maker
from babelqueue.state.sweeping import Sweeps

_ID_BYTES = 16
_ESCAPE = "backslashreplace"
_NO_RECORD = Record(b"", b"")
_ALWAYS, _NEVER = b"", b"never"
"""Conditions for the function `write_state`."""

_READ = "SELECT * FROM {schema}.read_state($1)"
_WRITE = "SELECT * FROM {schema}.write_state($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
# For a caller's driver, which needs the types. Without the sweep, they lock no other rows.
_GET_ONE = "SELECT _value, _version FROM {schema}.read_state(ARRAY[$1::bytea])"
_PUT = """
    SELECT 1 FROM {schema}.write_state($1::bytea[], $2::bytea[], $3::bytea[], $4::bytea[],
        $5::bytea[], $6::bytea[], $7::bytea[], $8::bigint[], true, 0)
"""
# The expressions are those of the index state_by_name.
_NAMES = """
    SELECT name FROM {schema}.state
    WHERE collection = $1 AND partition <> '' AND sha256(partition) = sha256($2::bytea)
        AND substr(name, 1, 1000) >= substr($3::bytea, 1, 1000) AND name > $3::bytea
    ORDER BY substr(name, 1, 1000), name LIMIT $4
"""


class PostgresState(StateStore, SqlWriting):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._now, self._read, self._write, self._names = map(
            database.schema.sql, ("SELECT {now}", _READ, _WRITE, _NAMES)
        )
        self._sweeps = Sweeps()

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(Database(Options(url)))

    def now(self) -> float:
        ((microseconds,),) = self._database.query(self._now)
        return float(microseconds / 1e6)

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        if not keys:
            return []
        ids = list(map(_id_of, keys))
        found = _records(self._database.query(self._read, bytea_array(ids)))
        return list(map(found.get, ids))

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        check_groups(groups)
        writes = [write for group in groups for write in group]
        by_id = {_id_of(write.key): write for write in writes}
        if not writes:
            return [Outcome(True, []) for _ in groups]
        is_each_alone = len(by_id) == len(writes) == len(groups) and all(groups)
        if is_each_alone and not any(isinstance(write, Add) for write in writes):
            return self._commit_each(by_id, durable)
        ids = {write.key: _id_of(write.key) for write in writes}

        def apply(db: Connection) -> list[Outcome]:
            # Writes that cannot apply lock their ids, and return what those hold.
            _, records = self._apply(db.query, by_id, {}, lambda write: _NEVER, durable)
            outcomes, applied = decide(groups, ids, records, record_maker())
            if applied:
                self._apply(db.query, applied, records, lambda write: _ALWAYS, durable)
            return outcomes

        return self._database.transaction(apply)

    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        check_scan(partition, limit)
        where = collection, partition.encode(errors=_ESCAPE), cursor.encode(errors=_ESCAPE)
        names = [name.decode() for (name,) in self._database.query(self._names, *where, limit)]
        return self._page(collection, partition, names, limit)

    def is_on(self, backend: Backend) -> bool:
        place = self._database.options.place
        return any(
            isinstance(it, Database) and it.options.place == place for it in backend.arguments
        )

    def sql_to_get(self, key: Key) -> Sql:
        return self._database.schema.sql(_GET_ONE), [_id_of(key)]

    def sql_to_put(self, puts: Sequence[Put]) -> list[Sql]:
        writes, make = {_id_of(put.key): put for put in puts}, record_maker()
        new = {id: make(put.value) for id, put in writes.items()}
        columns, ttls = _columns(writes, new, _condition)
        return [(self._database.schema.sql(_PUT), [*columns, ttls])]

    def exists(self) -> bool:
        return bool(self._database.installed_version())

    def close(self) -> None:
        self._database.close()

    def _commit_each(self, writes: Mapping[bytes, Write], durable: bool) -> list[Outcome]:
        """Independent puts and deletes need only one statement, which checks their conditions."""
        make = record_maker()
        new = {id: make(write.value) for id, write in writes.items() if isinstance(write, Put)}
        refused, found = self._apply(self._database.query, writes, new, _condition, durable)
        return [
            Outcome(False, [found.get(id)]) if id in refused else Outcome(True, [new.get(id)])
            for id in writes
        ]

    def _apply(
        self,
        query: Callable[..., list[Row]],
        writes: Mapping[bytes, Write],
        records: Mapping[bytes, Record],
        condition: Callable[[Write], bytes],
        durable: bool,
    ) -> tuple[set[bytes], dict[bytes, Record]]:
        """Store `records` for `writes`. Returns the ids that were refused, and what they hold."""
        columns, ttls = _columns(writes, records, condition)
        # A sweep locks rows out of order, so no other lock may be waited for after it.
        sweep = self._sweeps.limit(len(writes)) if records else 0
        ((refused, *found, swept),) = query(
            self._write, *map(bytea_array, columns), integers(ttls), int(durable), sweep
        )
        self._sweeps.note(swept or 0, sweep)
        return set(refused or ()), _records(zip(*found, strict=True) if found[0] else ())


def _columns(
    writes: Mapping[bytes, Write],
    records: Mapping[bytes, Record],
    condition: Callable[[Write], bytes],
) -> tuple[list[list[bytes]], list[int]]:
    """The arrays that `write_state` takes. The last is the ttls."""
    ids = sorted(writes)
    ordered = [writes[id] for id in ids]
    new = [records.get(id, _NO_RECORD) for id in ids]
    columns = [
        ids,
        [write.key.collection.encode() for write in ordered],
        [write.key.partition.encode("utf-8", _ESCAPE) for write in ordered],
        [write.key.name.encode("utf-8", _ESCAPE) for write in ordered],
        list(map(condition, ordered)),
        [record.version for record in new],
        [record.value for record in new],
    ]
    return columns, [0 if isinstance(w, Delete) else int(w.ttl * 1e6) + 1 for w in ordered]


def _condition(write: Write) -> bytes:
    return _ALWAYS if write.if_version is None else b"=" + write.if_version


def _records(rows: Iterable[Row]) -> dict[bytes, Record]:
    return {id: Record(value, version) for id, value, version in rows}


def _id_of(key: Key) -> bytes:
    """A digest, since an index entry holds at most about 2,700 bytes and a key may be longer."""
    collection, name, partition = key
    partition = partition and partition.encode("utf-8", _ESCAPE).hex()
    return sha256(f"{collection} {partition} {name}".encode("utf-8", _ESCAPE)).digest()[:_ID_BYTES]
