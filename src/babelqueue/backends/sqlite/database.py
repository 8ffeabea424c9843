"""One SQLite connection, shared by a process's threads, with its errors translated."""

import contextlib
import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

from babelqueue.backends.sqlite import schema, wal
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError, BusyError, ConfigurationError, TransportError

T = TypeVar("T")

OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""

BUSY_PAUSE = 0.001
"""SQLite's own busy handler backs off to 100 ms, which starves a writer among many."""

POLL = 0.018
"""How soon a write by another process is noticed."""

_REMEDIES = {
    sqlite3.SQLITE_FULL: "free some disk space",
    sqlite3.SQLITE_IOERR: "check that the disk is sound and not full",
    sqlite3.SQLITE_READONLY: "the file and its folder must be writable",
    sqlite3.SQLITE_CANTOPEN: "its folder must exist, and both must be writable",
    sqlite3.SQLITE_NOTADB: "check the path in the URL",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
}


class Database:
    _lock: threading.Lock
    _trim_at: float

    def __init__(
        self, path: str | None, synchronous: str = "FULL", busy_timeout: float = 30.0
    ) -> None:
        """With no path, the database is in memory and lasts as long as this object."""
        self.path = path
        self.name = path or "the in-memory queue"
        self._synchronous = synchronous
        self._busy_timeout = busy_timeout
        self._reset()
        reset_after_fork(self._reset)
        with _databases_lock:
            _databases.add(self)

    def run(
        self,
        work: Callable[[Connection], T],
        *,
        writes: bool = False,
        durable: bool = True,
        since: float | None = None,
        patience: float | None = None,
    ) -> T:
        """For a quick query, or one statement that writes. Tried again while the file is busy.

        `since` is when the caller began to wait, if that was earlier. Without `durable`, a
        commit does not wait for the disk.
        """
        while True:
            with self._lock:
                try:
                    connection = self._connected()
                    result = work(connection) if durable else self._unsynced(work, connection)
                    if writes:
                        self._after_commit(connection)
                    return result
                except sqlite3.Error as error:
                    if _code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                        self._restart_log()
                    if _code_of(error) != sqlite3.SQLITE_BUSY:
                        raise self._explain(error) from error
            self.contended_at = time.monotonic()
            since = since or self.contended_at
            if time.monotonic() - since >= (patience or self._busy_timeout):
                raise BusyError(
                    f"{self.name} was locked by another writer for {self._busy_timeout:g} s, so "
                    "nothing was written; try again, or raise ?busy_timeout="
                )
            time.sleep(BUSY_PAUSE)

    def write(self, work: Callable[[Connection], T], *, since: float | None = None) -> T:
        """Commit all of `work` or none of it."""

        def transact(connection: Connection) -> T:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        return self.run(transact, writes=True, since=since)

    def write_in_steps(self, step: Callable[[Connection], int]) -> int:
        """Commit `step` until it changes no row, with other writers in between. Returns the sum."""
        total = 0
        while changed := self.write(step):
            total += changed
            time.sleep(2 * BUSY_PAUSE)
        return total

    def read(self, work: Callable[[Connection], T]) -> T:
        """For work that may be long. It sees one snapshot, and holds up no writer of a file."""
        if not self.path:
            return self.run(work)
        reader = Database(self.path, self._synchronous, self._busy_timeout)

        def in_snapshot(connection: Connection) -> T:
            with connection:
                connection.execute("BEGIN")
                return work(connection)

        # The shared connection stays open, so that closing the reader never has to checkpoint.
        self.run(lambda connection: None)
        with contextlib.closing(reader):
            return reader.run(in_snapshot)

    def checkpoint(self) -> None:
        """Move the log's changes into the file now."""
        if self.path:
            self.run(lambda connection: self._checkpoint(connection, overdue=True))

    def wait_for_write(self, since: int, timeout: float) -> None:
        """Until this process has written since `writes` was `since`, or another may have."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._sleepers += 1
            try:
                while self.writes == since and (remaining := deadline - time.monotonic()) > 0:
                    self._written.wait(min(remaining, POLL) if self.path else remaining)
                    if self.path and wal.is_fresh(self.path):
                        return
            finally:
                self._sleepers -= 1

    def close(self) -> None:
        with self._lock:
            self._close_file()

    def _reset(self) -> None:
        self.writes = 0
        self.contended_at = -math.inf
        self._lock = threading.Lock()
        self._written = threading.Condition(self._lock)
        self._sleepers = 0
        self._connection: Connection | None = None
        self._checkpointer: Connection | None = None
        self._inode: int | None = None
        self._checkpoint_above = wal.LIMIT
        self._trim_at = 0.0

    def _unsynced(self, work: Callable[[Connection], T], connection: Connection) -> T:
        connection.execute("PRAGMA synchronous = NORMAL")
        try:
            return work(connection)
        finally:
            connection.execute(f"PRAGMA synchronous = {self._synchronous}")

    def _connected(self) -> Connection:
        # Writes to a deleted or replaced file would succeed, and be lost.
        if self.path and self._inode != _inode_of(self.path):
            self._close_file()
        if not self._connection:
            self._connection = self._connect()
            self._inode = _inode_of(self.path) if self.path else None
        return self._connection

    def _connect(self) -> Connection:
        _check_version()
        is_new = not os.path.exists(self.path or ".")
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
        )
        if self.path and is_new:
            with contextlib.suppress(OSError):  # Payloads are private. The log inherits the mode.
                os.chmod(self.path, os.stat(self.path).st_mode & 0o770)
        try:
            if schema.version_of(connection, self.name) == 0:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = {self._synchronous};
                PRAGMA fullfsync = ON;
                PRAGMA secure_delete = FAST;
                PRAGMA wal_autocheckpoint = 0;
                PRAGMA journal_size_limit = {wal.LIMIT};
            """)
            schema.migrate(connection, self.name)
        except BaseException:
            connection.close()
            raise
        return connection

    def _after_commit(self, connection: Connection) -> None:
        self.writes += 1
        if self._sleepers:
            self._written.notify_all()
        # Looking at the log's size makes the next sync a fifth slower, so not every commit does.
        if self.path and (now := time.monotonic()) >= self._trim_at:
            self._trim_at = now + wal.CHECK_EVERY
            self._trim_log(connection, self.path)

    def _trim_log(self, connection: Connection, path: str) -> None:
        # The commit stands whatever happens here, and the next one tries again.
        with contextlib.suppress(sqlite3.Error, OSError):
            size = os.stat(f"{path}-wal").st_size
            if size <= wal.LIMIT:
                self._checkpoint_above = wal.LIMIT
            elif size > self._checkpoint_above:
                self._checkpoint(connection, overdue=self._checkpoint_above > wal.LIMIT)
                self._checkpoint_above = size + wal.LIMIT // 2

    def _restart_log(self) -> None:
        """On a full disk the log cannot grow, but workers can drain the queue by reusing it."""
        if self.path and self._connection:
            with contextlib.suppress(sqlite3.Error):
                self._checkpoint(self._connection, overdue=True)

    def _checkpoint(self, connection: Connection, *, overdue: bool) -> None:
        self._checkpointer = self._checkpointer or self._connect()
        wal.checkpoint(connection, self._checkpointer, overdue=overdue)

    def _close_file(self) -> None:
        if self.path:
            for connection in filter(None, (self._checkpointer, self._connection)):
                connection.close()
            self._connection = self._checkpointer = None

    def _explain(self, error: sqlite3.Error) -> BabelQueueError:
        code = _code_of(error)
        remedy = f"; {_REMEDIES[code]}" if code in _REMEDIES else ""
        kind = ConfigurationError if code == sqlite3.SQLITE_NOTADB else TransportError
        return kind(f"cannot use {self.name}: {error}{remedy}")


def _check_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        needed, found = (
            ".".join(map(str, version)) for version in (OLDEST_SQLITE, sqlite3.sqlite_version_info)
        )
        raise ConfigurationError(
            f"the embedded queue needs SQLite {needed} or newer, and this Python has {found}; "
            "use a Python that brings a newer one, such as uv's or conda's, or another broker"
        )


def _code_of(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


# SQLite tracks file locks for the whole process. A child that inherited an open connection would
# believe that it holds locks which it does not, even on new connections. So close before forking.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_databases_lock = threading.Lock()
_forking = threading.local()


def _before_fork() -> None:
    _databases_lock.acquire()
    _forking.locks = [_databases_lock]
    for database in sorted(_databases, key=id):
        database._lock.acquire()
        _forking.locks.append(database._lock)
        database._close_file()


def _after_fork() -> None:
    for lock in _forking.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_databases_lock.release
    )
