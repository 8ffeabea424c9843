"""The state store in PostgreSQL, in the schema that the queue may share."""

import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Self

from babelqueue.backends.postgres.connection import Connection, Row, bytea_array
from babelqueue.backends.postgres.database import Database
from babelqueue.backends.postgres.options import Options
from babelqueue.envelope.text import well_formed
from babelqueue.state.base import (
    Delete,
    Group,
    Key,
    Outcome,
    Page,
    Record,
    StateStore,
    Write,
    check_groups,
    check_scan,
    is_allowed,
    new_version,
    value_after,
)

_LOCKS = 256
"""Shards share this many advisory locks, so that a large commit cannot fill the lock table."""
_SWEEP_EVERY = 1.0
"""Seconds between two searches for expired rows, unless the last one left some behind."""
_LEAST_SWEPT = 100
_KEY_PARTS = ("collection", "partition", "name")

_NOW = "SELECT {now}"
# A row that does not exist yet cannot be locked, so writers lock its shard.
_LOCK = """
    SELECT count(pg_advisory_xact_lock(hashtext('babelqueue state {schema_name}'), shard)),
        CASE WHEN NOT $2::boolean THEN set_config('synchronous_commit', 'off', true) END
    FROM unnest($1::integer[]) shard
"""
_READ = """
    SELECT id, value, version FROM {schema}.state
    WHERE id = ANY($1::bytea[]) AND expires_at > (SELECT {now})
"""
_WRITE = """
    WITH deleted AS (DELETE FROM {schema}.state WHERE id = ANY($1::bytea[]))
    INSERT INTO {schema}.state (id, collection, partition, name, version, value, expires_at)
    SELECT id, convert_from(collection, 'UTF8'), partition, name, version, value,
        (SELECT {now}) + ttl
    FROM unnest($2::bytea[], $3::bytea[], $4::bytea[], $5::bytea[], $6::bytea[], $7::bytea[],
                $8::bigint[]) AS new (id, collection, partition, name, version, value, ttl)
    ON CONFLICT (id) DO UPDATE
    SET version = excluded.version, value = excluded.value, expires_at = excluded.expires_at
"""
_SWEEP = """
    WITH expired AS MATERIALIZED (
        SELECT id FROM {schema}.state WHERE expires_at <= (SELECT {now})
        ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED
    )
    DELETE FROM {schema}.state WHERE id = ANY(ARRAY(SELECT id FROM expired)) RETURNING 1
"""
# The expressions are those of the index state_by_name.
_NAMES = """
    SELECT name FROM {schema}.state
    WHERE collection = $1 AND partition <> '' AND sha256(partition) = sha256($2::bytea)
        AND substr(name, 1, 1000) >= substr($3::bytea, 1, 1000) AND name > $3::bytea
    ORDER BY substr(name, 1, 1000), name LIMIT $4
"""


class PostgresState(StateStore):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._sql = database.schema.sql
        self._sweep_at = 0.0

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(Database(Options(url)))

    def now(self) -> float:
        ((microseconds,),) = self._database.query(self._sql(_NOW))
        return float(microseconds / 1e6)

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        if not keys:
            return []
        ids = [_id_of(key) for key in keys]
        found = _records(self._database.query(self._sql(_READ), bytea_array(ids)))
        return [found.get(each) for each in ids]

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        check_groups(groups)
        ids = {write.key: _id_of(write.key) for group in groups for write in group}
        # In order, so that two commits cannot wait for each other.
        locks = sorted({zlib.crc32(_bytes(key.shard)) % _LOCKS for key in ids})

        def apply(db: Connection) -> list[Outcome]:
            db.query(self._sql(_LOCK), _integer_array(locks), durable)
            found = _records(db.query(self._sql(_READ), bytea_array(list(ids.values()))))
            applied: dict[bytes, Write] = {}
            outcomes = [_decide(group, ids, found, applied) for group in groups]
            if applied:
                self._write(db, applied, found)
                self._sweep(db, len(applied))
            return outcomes

        return self._database.transaction(apply) if ids else [Outcome(True, []) for _ in groups]

    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        check_scan(partition, limit)
        where = collection, _bytes(partition), _bytes(cursor)
        names = [
            name.decode() for (name,) in self._database.query(self._sql(_NAMES), *where, limit)
        ]
        return self._page(collection, partition, names, limit)

    def close(self) -> None:
        self._database.close()

    def _write(
        self, db: Connection, applied: Mapping[bytes, Write], records: Mapping[bytes, Record]
    ) -> None:
        kept = {id: write for id, write in applied.items() if not isinstance(write, Delete)}
        columns = [
            [id for id in applied if id not in kept],
            list(kept),
            *([_bytes(getattr(write.key, part)) for write in kept.values()] for part in _KEY_PARTS),
            [records[id].version for id in kept],
            [records[id].value for id in kept],
        ]
        ttls = _integer_array(round(write.ttl * 1e6) for write in kept.values())
        db.query(self._sql(_WRITE), *map(bytea_array, columns), ttls)

    def _sweep(self, db: Connection, written: int) -> None:
        """Removes more rows than a commit adds, so the table stays bounded without `maintain`."""
        if time.monotonic() >= self._sweep_at:
            limit = _LEAST_SWEPT + 2 * written
            if len(db.query(self._sql(_SWEEP), limit)) < limit:
                self._sweep_at = time.monotonic() + _SWEEP_EVERY


def _decide(
    group: Group,
    ids: Mapping[Key, bytes],
    records: dict[bytes, Record],
    applied: dict[bytes, Write],
) -> Outcome:
    """If the group's conditions hold, change `records` and note its writes in `applied`."""
    is_applied = all(is_allowed(write, records.get(ids[write.key])) for write in group)
    for write in group if is_applied else ():
        applied[id := ids[write.key]] = write
        found = records.pop(id, None)
        if not isinstance(write, Delete):
            records[id] = Record(value_after(write, found), new_version())
    return Outcome(is_applied, [records.get(ids[write.key]) for write in group])


def _records(rows: Iterable[Row]) -> dict[bytes, Record]:
    return {id: Record(value, version) for id, value, version in rows}


def _id_of(key: Key) -> bytes:
    """A digest, since an index entry holds at most about 2,700 bytes and a key may be longer."""
    return sha256(b"\xff".join(map(_bytes, key))).digest()  # UTF-8 never has that byte.


def _bytes(text: str) -> bytes:
    return well_formed(text).encode()


def _integer_array(numbers: Iterable[int]) -> str:
    return f"{{{','.join(map(str, numbers))}}}"
