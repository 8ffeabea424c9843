"""The stores that processes share, written once on the state store."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from sqlite3 import Connection

from msgspec import Struct

from babelqueue.exceptions import missing_extra
from babelqueue.idempotency.store import LEASE, TTL, ClaimingStore, Entry
from babelqueue.state.base import ABSENT, Delete, Key, Put, Record, StateStore
from babelqueue.state.sqlite import Row, SqliteState, UnversionedTable


class Claim(Struct, eq=False, gc=False):
    """A claim that is made and ended as part of a batch."""

    key: str
    holder: str = ""
    start_by: float = 0.0
    """By the monotonic clock. 0 until the store has answered."""
    written: Record | None = None
    """Set if the claim was won, until the store is known to have its outcome."""
    finished: Entry | None = None
    """Set if the message has finished already."""
    has_ended: bool = False
    outcome: bytes | None = None
    """The record that is to replace it, if its handler succeeded."""


class SharedStore(ClaimingStore):
    """A record's value is `<holder>:<result>`, and a finished message has no holder."""

    def __init__(
        self, state: StateStore, *, ttl: float | timedelta = TTL, lease: float | timedelta = LEASE
    ) -> None:
        super().__init__(ttl=ttl, lease=lease)
        self._state = state
        self._claimed: dict[str | None, Record | None] = {}
        """Each holder's claim as it was written, so that ending it needs no read."""

    def claim_all(self, claims: Sequence[Claim]) -> None:
        lease = self.lease
        puts = [[Put(_key(c.key), _value_of(c.holder, b"null"), lease, ABSENT)] for c in claims]
        for claim, outcome in zip(claims, self._state.commit(puts, durable=False), strict=True):
            (record,) = outcome.records
            if outcome.applied:
                claim.written = record
            elif record and (entry := _entry_of(record.value)).holder is None:
                claim.finished = entry

    def send_record(self, claim: Claim, record: bytes) -> bool:
        """Start to replace the claim without waiting, if the store can. `end_all` must follow."""
        return False

    def end_all(self, claims: Sequence[Claim]) -> None:
        """Replace each claim that was won with its outcome, or free it."""
        won = [(claim, claim.written.version) for claim in claims if claim.written]
        writes = [
            [Delete(_key(claim.key), version)]
            if claim.outcome is None
            else [Put(_key(claim.key), _value_of(None, claim.outcome), self._ttl, version)]
            for claim, version in won
        ]
        for (claim, _), outcome in zip(won, self._state.commit(writes) if won else (), strict=True):
            if outcome.applied:
                continue
            # It has been renewed or has expired, or else the reply to `send_record` was lost.
            if claim.outcome is None:
                self.release(claim.key, claim.holder)
            elif not _is_finished_as(outcome.records[0], claim.outcome):
                self.finish(claim.key, claim.holder, claim.outcome)

    def stop_renewing(self, holder: str) -> None:
        super().stop_renewing(holder)
        self._claimed.pop(holder, None)

    def close(self) -> None:
        self._state.close()

    def _get(self, key: str) -> Entry | None:
        (record,) = self._state.get([_key(key)])
        return _entry_of(record.value) if record else None

    def _put(self, key: str, entry: Entry, lifetime: float, holder: str | None) -> Entry | None:
        put = Put(_key(key), _value_of(entry.holder, entry.result), lifetime)
        outcome = self._state.update(
            put.key,
            lambda found: None if found and _entry_of(found.value).excludes(holder) else put,
            guess=self._claimed.pop(holder, None),
            # A power cut ends the holder too, so its claim need not outlast one.
            durable=entry.holder is None,
        )
        (record,) = outcome.records
        if record and not outcome.applied:
            return _entry_of(record.value)
        if entry.holder:
            self._claimed[entry.holder] = record
        return None

    def _renew(self, key: str, holder: str | None) -> None:
        def renewal(found: Record | None) -> Put | None:
            if found and _is_held_by(found, holder):
                return Put(_key(key), found.value, self._lifetime(holder))
            return None

        self._state.update(_key(key), renewal, guess=self._claimed.get(holder))

    def _delete(self, key: str, holder: str | None) -> None:
        self._state.update(
            _key(key),
            lambda found: Delete(_key(key)) if found and _is_held_by(found, holder) else None,
            guess=self._claimed.pop(holder, None),
        )


class SqliteStore(SharedStore):
    """For one machine. `url` is that of an embedded queue, whose file it may share."""

    def __init__(
        self, url: str, *, ttl: float | timedelta = TTL, lease: float | timedelta = LEASE
    ) -> None:
        super().__init__(SqliteState.from_url(url, _ClaimsTable()), ttl=ttl, lease=lease)


class PostgresStore(SharedStore):
    """For any workers. `url` may be the queue's, whose schema it then shares."""

    def __init__(
        self, url: str, *, ttl: float | timedelta = TTL, lease: float | timedelta = LEASE
    ) -> None:
        from babelqueue.state.postgres import PostgresState  # psycopg is an extra.

        super().__init__(PostgresState.from_url(url), ttl=ttl, lease=lease)


class RedisStore(SharedStore):
    """One key for each message, named `key_prefix` plus its id. `url` may be the queue's."""

    def __init__(
        self,
        url: str,
        *,
        ttl: float | timedelta = TTL,
        lease: float | timedelta = LEASE,
        key_prefix: str = "babelqueue:idempotency:",
    ) -> None:
        try:
            from babelqueue.backends.redis.urls import check_prefix
            from babelqueue.idempotency.redis_keys import RedisKeys
        except ModuleNotFoundError as error:
            raise missing_extra("RedisStore", error.name, "redis") from None
        keys = RedisKeys.from_url(url)
        keys.prefix = check_prefix(key_prefix)
        super().__init__(keys, ttl=ttl, lease=lease)
        self._keys = keys

    def send_record(self, claim: Claim, record: bytes) -> bool:
        assert claim.written
        put = Put(_key(claim.key), _value_of(None, record), self._ttl, claim.written.version)
        return self._keys.send_ahead(put, partial(setattr, claim, "written", None))

    def end_all(self, claims: Sequence[Claim]) -> None:
        self._keys.read_replies()
        super().end_all(claims)


class _ClaimsTable(UnversionedTable):
    """Every release shares this table."""

    def value_of(self, db: Connection, name: str, now: float) -> bytes | None:
        query = "SELECT holder, result FROM claims WHERE key = ? AND expires_at > ?"
        row = db.execute(query, (name, now)).fetchone()
        return _value_of(*row) if row else None

    def write(self, db: Connection, rows: Sequence[Row]) -> None:
        statement = "REPLACE INTO claims (key, holder, result, expires_at) VALUES (?, ?, ?, ?)"
        for key, record, expires_at in rows:
            entry = _entry_of(record.value)
            db.execute(statement, (key.name, entry.holder, entry.result, expires_at))

    def delete(self, db: Connection, keys: Sequence[Key]) -> None:
        db.executemany("DELETE FROM claims WHERE key = ?", [(key.name,) for key in keys])

    def sweep(self, db: Connection, now: float, limit: int) -> int:
        expired = "SELECT key FROM claims WHERE expires_at <= ? LIMIT ?"
        return db.execute(f"DELETE FROM claims WHERE key IN ({expired})", (now, limit)).rowcount


def _key(name: str) -> Key:
    return Key("idempotency", name)


def _value_of(holder: str | None, result: bytes) -> bytes:
    return f"{holder or ''}:".encode() + result


def _entry_of(value: bytes) -> Entry:
    holder, _, result = value.partition(b":")
    return Entry(holder.decode() or None, result)


def _is_finished_as(record: Record | None, result: bytes) -> bool:
    return record is not None and record.value == _value_of(None, result)


def _is_held_by(record: Record, holder: str | None) -> bool:
    return _entry_of(record.value).holder == holder
