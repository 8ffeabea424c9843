"""Stores on a DB-API connection. The caller brings the driver, so none is imported here."""

import inspect
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from babelqueue.exceptions import ConfigurationError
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

_RECORD = "id, body, queue, attempts"


class DbApiStore(LeasingStore):
    """Give it your `connection` to save rows in your transaction, which it never ends.

    For a relay, give it `connect` instead: a function that opens a connection, called again
    whenever one fails. A store is for one thread at a time, like its connection.
    """

    _connection_type: str
    _marker_attribute: str
    """An attribute that tells this driver's connections from the other driver's."""
    _id_type: str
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
        self._table = self._quote(table)

    def create_table(self) -> None:
        """Does nothing if the table exists."""
        self._run(
            f"CREATE TABLE IF NOT EXISTS {self._table} (id {self._id_type},"
            " queue TEXT NOT NULL, body TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0,"
            " last_error TEXT NOT NULL DEFAULT '', holder TEXT NOT NULL DEFAULT '',"
            " due_at DOUBLE PRECISION NOT NULL DEFAULT 0, UNIQUE (due_at, id))"
        )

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
        query = f"SELECT {_RECORD} FROM {self._table} ORDER BY id LIMIT {self._placeholder}"
        return records_of(self._run(query, limit))

    def mark_published(self, ids: list[str]) -> None:
        """Delete the rows."""
        if ids:
            self._run(f"DELETE FROM {self._table} WHERE {_among(ids)}")

    def mark_failed(self, id: str, error: str) -> None:
        self._run(f"{self._count_failure()} WHERE {_among([id])}", error)

    def reserve(self, holder: str, limit: int) -> list[OutboxRecord]:
        p, now = self._placeholder, time.time()
        due = f"SELECT id FROM {self._table} WHERE due_at <= {p} ORDER BY due_at, id LIMIT {p}"
        # A read first, so that an idle relay takes no write lock.
        any_due = self._run(due, now, 1)
        if self._in_transaction():
            raise open_transaction_error()
        if not any_due:
            return []
        lease = (
            f"UPDATE {self._table} SET holder = {p}, due_at = {p}"
            f" WHERE {self._among_due.format(due)} RETURNING {_RECORD}"
        )
        return records_of(sorted(self._run(lease, holder, now + self.lease, now, limit)))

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

    def _quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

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

    def _run(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        """Run in the caller's transaction if one is open, and otherwise in a new one."""
        is_ours = False
        try:
            if self._connect and self._connection is None:
                self._connection = self._checked(self._connect())
                self._connection.commit()  # whatever `connect` did to set it up
            is_ours = not self._in_transaction()
            rows = self._execute(statement, values)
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

    def _execute(self, statement: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(statement, values)
            rows = cursor.fetchall() if cursor.description else []
        # The caller's connection may have a row factory.
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


class SqliteOutboxStore(DbApiStore):
    """The outbox as a table in your SQLite database."""

    _connection_type = "sqlite3.Connection"
    _marker_attribute = "in_transaction"
    # Without AUTOINCREMENT ids are used again, and a stalled relay could delete an unsent row.
    _id_type = "INTEGER PRIMARY KEY AUTOINCREMENT"
    _placeholder = "?"
    _among_due = "id IN ({})"

    def _in_transaction(self) -> bool:
        return bool(self._connection.in_transaction)


class PostgresOutboxStore(DbApiStore):
    """The outbox as a table in your PostgreSQL database."""

    _connection_type = "psycopg.Connection"
    _marker_attribute = "info"
    _id_type = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    _placeholder = "%s"
    # ARRAY runs the query once; with IN, the planner may repeat it and pass the limit.
    _among_due = "id = ANY(ARRAY({} FOR UPDATE SKIP LOCKED))"

    def _in_transaction(self) -> bool:
        if self._connection.closed and not self._connect:
            raise ConfigurationError(
                "the outbox's connection is closed; give the store connect= so that it reconnects"
            )
        return bool(self._connection.info.transaction_status)

    def _quote(self, name: str) -> str:
        return super()._quote(name).replace("%", "%%")


def _among(ids: Sequence[str]) -> str:
    """Ids are written into the SQL: integers are safe there, and parameters are limited."""
    return f"id IN ({', '.join(map(str, row_numbers(ids)))})"
