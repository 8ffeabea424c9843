"""A store for the processes of one machine."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from sqlite3 import Connection

from babelqueue.backends.sqlite.options import Options
from babelqueue.envelope.text import well_formed
from babelqueue.idempotency.store import LEASE, TTL, ClaimingStore, Entry

# Two go for each one that comes, so the table stays bounded though nobody calls `maintain`.
_PRUNE = "DELETE FROM claims WHERE key IN (SELECT key FROM claims WHERE expires_at <= ? LIMIT 2)"


class SqliteStore(ClaimingStore):
    """`url` is that of an embedded queue, whose file it may share."""

    def __init__(
        self, url: str, *, ttl: float | timedelta = TTL, lease: float | timedelta = LEASE
    ) -> None:
        super().__init__(ttl=ttl, lease=lease)
        self._database = Options(url).database()

    def close(self) -> None:
        self._database.close()

    def _get(self, key: str) -> Entry | None:
        return self._database.run(lambda db: _live(db, key))

    def _put(self, key: str, entry: Entry, lifetime: float, holder: str | None) -> Entry | None:
        def put(db: Connection) -> Entry | None:
            other = _live(db, key)
            if other and other.shuts_out(holder):
                return other
            now = time.time()
            row = well_formed(key), entry.holder, entry.result, now + lifetime
            db.execute(
                "REPLACE INTO claims (key, holder, result, expires_at) VALUES (?,?,?,?)", row
            )
            if entry.holder is None:
                db.execute(_PRUNE, (now,))
            return None

        if entry.holder:  # A power cut ends the holder too, so its claim need not outlast one.
            return self._database.run(partial(_commit_unsynced, put), writes=True)
        return self._database.write(put)

    def _renew(self, key: str, holder: str | None) -> None:
        statement = "UPDATE claims SET expires_at = ? WHERE key = ? AND holder IS ?"
        lifetime = self._lifetime(holder)
        self._database.write(
            lambda db: db.execute(statement, (time.time() + lifetime, well_formed(key), holder))
        )

    def _delete(self, key: str, holder: str | None) -> None:
        statement = "DELETE FROM claims WHERE key = ? AND holder IS ?"
        self._database.write(lambda db: db.execute(statement, (well_formed(key), holder)))


def _commit_unsynced(work: Callable[[Connection], Entry | None], db: Connection) -> Entry | None:
    (usual,) = db.execute("PRAGMA synchronous").fetchone()
    db.execute("PRAGMA synchronous = NORMAL")
    try:
        with db:
            db.execute("BEGIN IMMEDIATE")
            return work(db)
    finally:
        db.execute(f"PRAGMA synchronous = {usual}")


def _live(db: Connection, key: str) -> Entry | None:
    query = "SELECT holder, result FROM claims WHERE key = ? AND expires_at > ?"
    row = db.execute(query, (well_formed(key), time.time())).fetchone()
    return Entry(*row) if row else None
