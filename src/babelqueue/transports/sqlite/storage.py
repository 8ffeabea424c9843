"""Upkeep of the embedded queue's file: retention, backups and checks."""

import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import EXPIRED, FINISHED, LEASED
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.transports.sql.columns import to_json
from babelqueue.transports.sql.storage import Retention
from babelqueue.transports.sqlite import timers
from babelqueue.transports.sqlite.inspection import Inspection
from babelqueue.transports.storage import Durability, Maintenance

_LEASE_EXPIRED = f"state = {LEASED} AND rank <= :now"
_EXPIRING = f"expires_at <= :now AND (state != {LEASED} OR rank <= :now)"
_PAGES_A_STEP = 2_000


class SqliteStorage(Inspection):
    def _maintain(self, retention: Retention, dry_run: bool) -> Maintenance:
        now = time.time()
        times: dict[str, object] = {"now": now} | {
            f"keep_{name}": 0 if keep is None else now - keep
            for name, keep in retention._asdict().items()
        }

        def count(table: str, condition: str) -> int:
            query = f"SELECT count(*) FROM {table} WHERE {condition}"
            return int(self._database.read(lambda db: db.execute(query, times).fetchone()[0]))

        def remove(table: str, key: str, condition: str) -> int:
            if dry_run:
                return count(table, condition)
            found = f"SELECT {key} FROM {table} WHERE {condition} LIMIT {timers.STEP}"
            statement = f"DELETE FROM {table} WHERE {key} IN ({found})"
            return self._database.write_in_steps(lambda db: db.execute(statement, times).rowcount)

        queues = self.queues()
        # Naming the queues lets the index find a state without reading the others.
        each = "queue IN (SELECT value FROM json_each(:queues)) AND "
        times["queues"] = to_json(queues)
        reclaimed, expired = (
            count("messages", each + _LEASE_EXPIRED),
            count("messages", each + _EXPIRING),
        )
        for queue in () if dry_run else queues:
            self._database.write_in_steps(partial(timers.make_ready, queue=queue, now=now))
            self._database.write_in_steps(partial(timers.expire, queue=queue, now=now))
        old = f"(state = {EXPIRED} AND rank <= :keep_expired)"
        if dry_run:
            old = f"({old} OR {_EXPIRING} AND expires_at <= :keep_expired)"
        has_state = count("sqlite_master", "name = 'state'")  # It is created on first use.
        return Maintenance(
            reclaimed=reclaimed,
            expired=expired,
            removed_finished=remove(
                "messages", "seq", f"{each}state = {FINISHED} AND rank <= :now"
            ),
            removed_expired=remove("messages", "seq", each + old),
            removed_dead=remove(
                "messages",
                "seq",
                f"died_at <= :keep_dead AND NOT (state = {LEASED} AND rank > :now)",
            ),
            removed_workers=remove("workers", "id", "stale_at <= :now"),
            removed_retries=remove("retries", "key", "updated_at <= :keep_retries"),
            removed_claims=remove("claims", "key", "expires_at <= :now"),
            removed_state=remove("state", "rowid", "expires_at <= :now") if has_state else 0,
            freed_bytes=self._give_space_back(dry_run),
        )

    def backup(self, path: str | os.PathLike[str]) -> None:
        target = os.path.abspath(path)
        if os.path.lexists(target):
            raise ConfigurationError(f"{target} exists already; choose a new name for the backup")

        def copy_to(unfinished: str, source: Connection) -> None:
            with closing(sqlite3.connect(unfinished)) as copy:
                source.backup(copy)

        try:
            with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
                unfinished = os.path.join(folder, "backup")
                self._database.read(partial(copy_to, unfinished))
                if self._database.path:
                    shutil.copymode(self._database.path, unfinished)
                os.rename(unfinished, target)
        except OSError as error:
            raise TransportError(f"cannot write the backup {target}: {error.strerror}") from error

    def check_integrity(self) -> list[str]:
        rows = self._database.read(lambda db: db.execute("PRAGMA integrity_check").fetchall())
        return [problem for (problem,) in rows if problem != "ok"]

    def durability(self) -> Durability:
        """As the connection that writes reports it."""
        query = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
        mode, level = self._database.run(lambda db: db.execute(query).fetchone())
        return Durability(mode, ("off", "normal", "full", "extra")[level])

    def _give_space_back(self, dry_run: bool) -> int:
        def unused(connection: Connection) -> int:
            query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
            return int(connection.execute(query).fetchone()[0])

        def shrink(connection: Connection) -> int:
            before = unused(connection)
            # Each step of this statement frees one page, and only a script takes them all.
            connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_A_STEP})")
            return max(before - unused(connection), 0)

        if dry_run:
            return self._database.read(unused)
        freed = 0
        while step := self._database.run(shrink, writes=True):
            freed += step
        self._database.checkpoint()
        return freed
