"""A small pool of connections, shared by a process's threads, with its errors translated."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

import psycopg
from psycopg import errors

from babelqueue.backends.postgres.connection import Connection, Row
from babelqueue.backends.postgres.options import Options
from babelqueue.backends.postgres.permits import Permits
from babelqueue.backends.postgres.schema import Schema
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError, BusyError, ConfigurationError, TransportError

T = TypeVar("T")

OLDEST_SERVER = 14
LONG_TIMEOUT = 600.0
"""Seconds allowed to a statement that may read a whole table."""

# Nothing was written, and a new connection may reach the new primary or create the schema again.
_NEEDS_NEW_CONNECTION = (
    errors.ReadOnlySqlTransaction,
    errors.InvalidSchemaName,
    errors.UndefinedTable,
)
_ATTEMPTS = 3
_REMEDIES = {
    "25006": "this server is read-only; point the URL at the primary, or list every host in it",
    "42501": "grant this role what docs/brokers/postgresql.md lists",
    "53100": "free some disk space on the server",
}
_OUTAGES = ("08", "57P", "25006")


class OutageError(TransportError):
    """The server is unreachable, stopping or read-only, whatever the statement."""


class Database:
    """Thread-safe and fork-safe. It connects on first use, and again after `close` or a failure."""

    _idle: list[Connection]

    def __init__(self, options: Options) -> None:
        self.options = options
        self.name = options.name
        self.schema = Schema(options.schema)
        self.is_reachable = True
        """False from a lost or refused connection until a new one is made."""
        self._reset()
        reset_after_fork(self._reset)

    def query(self, statement: str, *parameters: object, timeout: float | None = None) -> list[Row]:
        """Commit one statement; see `Connection.query`. `schema.sql` qualifies its names."""
        return self._run(lambda db: db.query(statement, *parameters), False, timeout)

    def transaction(self, work: Callable[[Connection], T]) -> T:
        """Commit all of `work` or none of it, at READ COMMITTED. After a deadlock it runs again."""
        return self._run(work, True, None)

    def query_without_schema(self, statement: str, *, timeout: float | None = None) -> list[Row]:
        """On a connection of its own, outside any transaction, and without creating the schema."""
        with self._aside() as connection:
            connection.timeout = timeout or connection.timeout
            return connection.query(statement)

    def installed_version(self) -> int:
        """The schema's format, or 0 if it is missing. It creates nothing."""
        with self._aside() as connection:
            return self.schema.installed_version(connection)

    def connect(self, *, migrate: bool = True) -> Connection:
        """A connection outside the pool, for the caller to close. `explain` its errors."""
        try:
            connection = Connection(self.options)
            try:
                if (found := connection.server_version // 10_000) < OLDEST_SERVER:
                    raise ConfigurationError(
                        f"{self.name} is version {found}; babelqueue needs {OLDEST_SERVER} or newer"
                    )
                if migrate:
                    self.schema.migrate(connection)
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            self.is_reachable = False
            raise self.explain(error) from None
        self.is_reachable = True
        return connection

    def explain(self, error: psycopg.Error) -> BabelQueueError:
        """Raise it `from None`: the original holds the password, and its detail may quote a row."""
        text = " ".join((error.diag.message_primary or str(error)).split())
        if isinstance(error, errors.LockNotAvailable):
            return BusyError(f"another transaction in {self.name} holds a lock: {text}")
        remedy = _REMEDIES.get(error.sqlstate or "")
        is_outage = not error.sqlstate or error.sqlstate.startswith(_OUTAGES)
        kind = OutageError if is_outage else TransportError
        return kind(f"cannot use {self.name}: {text}{f'; {remedy}' if remedy else ''}")

    def close(self) -> None:
        """Close the idle connections now, and the others when their work is done."""
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle = []
        self._permits = Permits(self.options.pool_size)

    @contextmanager
    def _aside(self) -> Iterator[Connection]:
        """A new connection in place of one of the pool's, so that their number does not grow."""
        permits = self._acquire()
        try:
            with self._lock:
                displaced = self._idle.pop() if self._idle else None
            if displaced:
                displaced.close()
            with closing(self.connect(migrate=False)) as connection:
                yield connection
        except psycopg.Error as error:
            raise self.explain(error) from None
        finally:
            permits.release()

    def _acquire(self) -> Permits:
        """Wait for the right to use a connection. Returns what to release afterwards."""
        permits, timeout = self._permits, self.options.socket_timeout
        if not permits.acquire(timeout):
            raise BusyError(
                f"all {self.options.pool_size} connections to {self.name} were in use for "
                f"{timeout:g} s, so nothing was written; try again, or raise ?pool_size="
            )
        return permits

    def _run(self, work: Callable[[Connection], T], atomic: bool, timeout: float | None) -> T:
        permits = self._acquire()
        try:
            attempts = 0
            while True:
                attempts += 1
                connection, home = self._take()
                connection.timeout = timeout or self.options.socket_timeout
                try:
                    if atomic or not connection.is_read_committed:
                        return _transact(connection, work)
                    return work(connection)
                except psycopg.Error as error:
                    is_misdirected = isinstance(error, _NEEDS_NEW_CONNECTION)
                    if is_misdirected or not connection.is_idle():
                        self.is_reachable = False
                        self.close()  # What broke this connection has broken the others too.
                    may_repeat = is_misdirected or isinstance(error, errors.DeadlockDetected)
                    if not may_repeat or attempts == _ATTEMPTS:
                        raise self.explain(error) from None
                finally:
                    self._give_back(connection, home)
        finally:
            permits.release()

    def _take(self) -> tuple[Connection, list[Connection]]:
        """A connection, and the list that it returns to unless `close` has replaced that."""
        while True:
            with self._lock:
                home = self._idle
                connection = home.pop() if home else None
            if not connection:
                return self.connect(), home
            if not connection.was_dropped():
                return connection, home
            connection.close()

    def _give_back(self, connection: Connection, home: list[Connection]) -> None:
        with self._lock:
            if home is self._idle and connection.is_idle():
                home.append(connection)
                return
        connection.close()


def _transact(connection: Connection, work: Callable[[Connection], T]) -> T:
    # The timeout frees this transaction's locks if the process is frozen or cut off.
    connection.run_script(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = "
        f"{min(connection.timeout, LONG_TIMEOUT) * 1000:.0f}"
    )
    try:
        result = work(connection)
    except Exception:
        if connection.is_in_transaction():
            connection.run_script("ROLLBACK")
        raise
    connection.run_script("COMMIT")
    return result
