"""Stores on a DB-API connection. The caller brings the driver, so none is imported here."""

import inspect
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.outbox.store import (
    DEFAULT_LEASE,
    DEFAULT_TABLE,
    LeasingStore,
    OutboxRecord,
    database_error,
    open_transaction_error,
    records_of,
    row_numbers,
    stored_queue,
)
from babelqueue.outbox.table import definition, quote
from babelqueue.transports.direct import Dialect

# An older row with the same key is leased, or waits for a retry.
_NONE_AHEAD = """AND (key_digest IS NULL OR NOT EXISTS (
    SELECT 1 FROM {} AS ahead
    WHERE ahead.key_digest = own.key_digest AND ahead.due_at > own.due_at AND ahead.id < own.id
))"""

Rows = list[tuple[Any, ...]]
Statements = Sequence[tuple[str, Sequence[object]]]


class DbApiStore(LeasingStore):
    """Give it your `connection` to save rows in your transaction, which it never ends.

    For a relay, give it `connect` instead: a function that opens a connection, called again
    whenever one fails. A store is for one thread at a time, like its connection.
    """

    _connection_type: str
    _marker_attribute: str
    """An attribute that tells this driver's connections from the other driver's."""
    _dialect: Dialect
    _columns_query: str
    """Gives the names of the columns of the table that its parameter names."""
    _placeholder: str
    _among_due: str
    """An SQL condition that a row's id is among those selected by the query put in `{}`."""

    def __init__(
        self,
        connection: Any = None,
        *,
        connect: Callable[[], Any] | None = None,
        table: str = DEFAULT_TABLE,
        lease: float | timedelta = DEFAULT_LEASE,
    ) -> None:
        super().__init__(lease)
        if (connection is None) == (connect is None) or not (connect is None or callable(connect)):
            raise ConfigurationError("give either a connection, or connect= a function to open one")
        if not isinstance(table, str) or not table or not table.isprintable():
            raise ConfigurationError(f"a table's name must be printable text, not {table!r}")
        self._connection: Any = None if connection is None else self._checked(connection)
        self._connect = connect
        self._name = table
        self._table = self._escape(quote(table))
        self._is_current = False

    def create_table(self, *, upgrade: bool = True) -> None:
        """Create the table if it is missing. With `upgrade`, add any columns that it lacks."""
        exists = bool(self._run(self._columns_query, self._name))
        if exists and (not upgrade or self._has_options()):
            return
        statements = definition(self._dialect, self._name, exists=exists)
        try:
            self._transact(lambda: self._alone([(self._escape(sql), ()) for sql in statements]))
        except TransportError as error:
            raise TransportError(f"{error}; have its owner run: {'; '.join(statements)};") from None

    def save(self, encoded: str, queue: str) -> str:
        """The driver's errors pass unchanged, since the caller must roll its transaction back."""
        if self._connect:
            raise ConfigurationError(
                "a store with connect= is for a relay; to save, make one on your own connection"
            )
        p = self._placeholder
        insert = f"INSERT INTO {self._table} (body, queue) VALUES ({p}, {p}) RETURNING id"
        return str(self._execute(insert, (encoded, stored_queue(queue)))[0][0])

    def fetch_unpublished(self, limit: int) -> list[OutboxRecord]:
        """Read the oldest rows without leasing them."""
        self._has_options()
        query = f"SELECT {self._record()} FROM {self._table} ORDER BY id LIMIT {self._placeholder}"
        return records_of(self._run(query, limit))

    def mark_published(self, ids: list[str]) -> None:
        """Delete the rows."""
        if ids:
            self._run(f"DELETE FROM {self._table} WHERE {_among(ids)}")

    def mark_failed(self, id: str, error: str) -> None:
        self._run(f"{self._count_failure()} WHERE {_among([id])}", error)

    def reserve(self, holder: str, limit: int) -> list[OutboxRecord]:
        p, now, table = self._placeholder, time.time(), self._table
        # A read first, so that an idle relay takes no write lock.
        any_due = self._run(f"SELECT id FROM {table} WHERE due_at <= {p} LIMIT 1", now)
        if self._in_transaction():
            raise open_transaction_error()
        if not any_due:
            return []
        had_options = self._has_options()
        in_turn = _NONE_AHEAD.format(table) if had_options else ""
        due = f"SELECT id FROM {table} AS own WHERE due_at <= {p} {in_turn} ORDER BY due_at, id"
        lease = (
            f"UPDATE {table} SET holder = {p}, due_at = {p}"
            f" WHERE {self._among_due.format(f'{due} LIMIT {p}')} RETURNING {self._record()}"
        )
        values = holder, now + self.lease, now, limit
        rows = self._transact(lambda: self._alone([(lease, values)]))
        if not had_options and self._has_options():  # A publish has just added the columns.
            rows = self._run(f"SELECT {self._record()} FROM {table} WHERE holder = {p}", holder)
        return records_of(sorted(rows))

    def renew(self, holder: str, ids: Sequence[str]) -> None:
        p = self._placeholder
        renewal = f"UPDATE {self._table} SET due_at = {p} WHERE holder = {p} AND {_among(ids)}"
        self._run(renewal, time.time() + self.lease, holder)

    def release(self, holder: str, ids: Sequence[str], error: str, delay: float) -> None:
        p = self._placeholder
        release = f"{self._count_failure()}, due_at = {p} WHERE holder = {p} AND {_among(ids)}"
        self._run(release, error, time.time() + delay, holder)

    def close(self) -> None:
        """Close the connection that `connect` opened. One that you passed in stays open."""
        if self._connect and self._connection is not None:
            connection, self._connection = self._connection, None
            connection.close()

    @abstractmethod
    def _in_transaction(self) -> bool: ...

    def _escape(self, sql: str) -> str:
        return sql

    def _alone(self, statements: Statements) -> Rows:
        """Run these while no other store does, and return the last one's rows."""
        return [self._execute(*statement) for statement in statements][-1]

    def _has_options(self) -> bool:
        """Whether the table has the columns that a publish fills."""
        if not self._is_current:
            self._is_current = ("key_digest",) in self._run(self._columns_query, self._name)
        return self._is_current

    def _record(self) -> str:
        return "id, body, queue, attempts" + (", options" if self._is_current else "")

    def _count_failure(self) -> str:
        return f"UPDATE {self._table} SET attempts = attempts + 1, last_error = {self._placeholder}"

    def _checked(self, connection: Any) -> Any:
        fits = hasattr(type(connection), self._marker_attribute)
        if not fits or inspect.iscoroutinefunction(connection.commit):
            raise ConfigurationError(
                f"{type(self).__name__} needs a {self._connection_type}, "
                f"not {type(connection).__module__}.{type(connection).__name__}"
            )
        return connection

    def _run(self, statement: str, *values: object) -> Rows:
        return self._transact(lambda: self._execute(statement, values))

    def _transact(self, work: Callable[[], Rows]) -> Rows:
        """Run in the caller's transaction if one is open, and otherwise in a new one."""
        is_ours = False
        try:
            if self._connect and self._connection is None:
                self._connection = self._checked(self._connect())
                self._connection.commit()  # whatever `connect` did to set it up
            is_ours = not self._in_transaction()
            rows = work()
            if is_ours:
                self._connection.commit()
        except BaseException as error:
            with suppress(Exception):  # A broken connection has nothing to roll back.
                if self._connect:
                    self.close()
                elif is_ours:
                    self._connection.rollback()
            if isinstance(error, ConfigurationError) or not isinstance(error, Exception):
                raise
            raise database_error(self._name, error) from None
        return rows

    def _execute(self, statement: str, values: Sequence[object]) -> Rows:
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(statement, values)
            rows = cursor.fetchall() if cursor.description else []
        # The caller's connection may have a row factory.
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


class SqliteOutboxStore(DbApiStore):
    """The outbox as a table in your SQLite database."""

    _connection_type = "sqlite3.Connection"
    _marker_attribute = "in_transaction"
    _dialect = "sqlite"
    _columns_query = "SELECT name FROM pragma_table_info(?)"
    _placeholder = "?"
    _among_due = "id IN ({})"

    def _in_transaction(self) -> bool:
        return bool(self._connection.in_transaction)


class PostgresOutboxStore(DbApiStore):
    """The outbox as a table in your PostgreSQL database."""

    _connection_type = "psycopg.Connection"
    _marker_attribute = "info"
    _dialect = "postgresql"
    _columns_query = (
        "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(quote_ident(%s))"
    )
    _placeholder = "%s"
    # ARRAY runs the query once; with IN, the planner may repeat it and pass the limit.
    _among_due = "id = ANY(ARRAY({} FOR UPDATE SKIP LOCKED))"

    def _in_transaction(self) -> bool:
        if self._connection.closed and not self._connect:
            raise ConfigurationError(
                "the outbox's connection is closed; give the store connect= so that it reconnects"
            )
        return bool(self._connection.info.transaction_status)

    def _escape(self, sql: str) -> str:
        return sql.replace("%", "%%")

    def _alone(self, statements: Statements) -> Rows:
        # Two relays that leased at once could each take a part of one key's rows.
        is_ours = not self._in_transaction()
        with self._connection.transaction():
            if is_ours:  # So that a relay which vanishes does not keep the lock.
                timeout = "SELECT set_config('idle_in_transaction_session_timeout', '30s', true)"
                self._execute(timeout, ())
            self._execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"outbox {self._name}",))
            return super()._alone(statements)


def _among(ids: Sequence[str]) -> str:
    """Ids are written into the SQL: integers are safe there, and parameters are limited."""
    return f"id IN ({', '.join(map(str, row_numbers(ids)))})"
