"""Inserts messages on a caller's own connection to the queue's file."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from typing import Any, cast

from babelqueue.backends.sqlite import schema, wal
from babelqueue.backends.sqlite.database import Database
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.direct import DirectInsert, Execute, Procedure, Rows, Statement, Work
from babelqueue.transports.sqlite.inserting import insert

# A write that changes nothing. It makes the driver begin a transaction if it would for any other
# write, and it waits for the write lock, which SQLite does not do once a transaction has read.
_BEGIN_WRITING = "DELETE FROM main.pending WHERE 0"


class SqliteDirectInsert(DirectInsert):
    dialect = "sqlite"

    def __init__(self, database: Database) -> None:
        self._database = database

    def insert(self, messages: Sequence[Outgoing]) -> Work[Duplicates | None]:
        main_file = (yield Statement("PRAGMA database_list"))[0][2]
        try:
            if not os.path.samefile(main_file, self._database.name):
                return None
        except OSError:  # One of the two has no file.
            return None
        if sqlite3.sqlite_version_info < wal.RACE_FIXED_IN:
            yield Statement("PRAGMA wal_autocheckpoint = 0")  # Our connections do it safely.
        return cast(Duplicates, (yield Procedure(partial(self._insert, messages))))

    def _insert(self, messages: Sequence[Outgoing], execute: Execute) -> Duplicates:
        connection = cast(Connection, _Connection(execute))
        try:
            connection.execute(_BEGIN_WRITING)
        except Exception as error:
            if "no such table" not in str(error):
                raise
            self._create_tables(connection)
            connection.execute(_BEGIN_WRITING)
        connection.execute("SAVEPOINT babelqueue")
        try:
            connection.execute(_BEGIN_WRITING)  # In autocommit mode, the lock was given up.
            if connection.execute("PRAGMA user_version").fetchone()[0] != len(schema.MIGRATIONS):
                schema.version_of(connection, self._database.name)
                raise self._not_set_up()
            duplicates = insert(messages, connection)
            connection.execute("RELEASE babelqueue")
        except BaseException:
            with suppress(Exception):  # Some errors, such as a full disk, roll everything back.
                connection.execute("ROLLBACK TO babelqueue")
                connection.execute("RELEASE babelqueue")
            raise
        return duplicates

    def _create_tables(self, connection: Connection) -> None:
        schema.version_of(connection, self._database.name)
        # The caller's transaction may hold the lock, so a long wait would be for nothing.
        try:
            self._database.run(lambda own: None, patience=1.0)
        except Exception as error:
            raise self._not_set_up() from error

    def _not_set_up(self) -> ConfigurationError:
        return ConfigurationError(
            f"the queue's tables in {self._database.name} cannot be made or upgraded inside your "
            "transaction; run `babelqueue setup` first"
        )


class _Result:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def fetchall(self) -> Rows:
        return self._rows

    def fetchone(self) -> Sequence[Any] | None:
        return self._rows[0] if self._rows else None


class _Connection:
    """As much of `sqlite3.Connection` as inserting uses."""

    def __init__(self, execute: Execute) -> None:
        self._execute = execute

    def execute(self, sql: str, values: Any = ()) -> _Result:
        return _Result(self._execute(Statement(sql, values)))
