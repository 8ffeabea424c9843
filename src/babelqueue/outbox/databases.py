"""Opens the outbox in the database that a URL names, for a relay."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from babelqueue.core.urls import clean_url
from babelqueue.exceptions import ConfigurationError
from babelqueue.outbox.dbapi import DbApiStore, PostgresOutboxStore, SqliteOutboxStore
from babelqueue.outbox.store import DEFAULT_TABLE


def store_opener(url: str, table: str = DEFAULT_TABLE) -> Callable[[], DbApiStore]:
    """Check the URL now. Each store that the function gives connects on first use."""
    scheme, _, rest = clean_url(url).partition("://")
    scheme, _, driver = scheme.partition("+")  # As in SQLAlchemy's URLs.
    if driver == "asyncpg":
        rest = re.sub("(?<=[?&])ssl=", "sslmode=", rest)
    if scheme in ("postgresql", "postgres"):
        connect = _postgres_connector(f"postgresql://{rest}")
        return partial(PostgresOutboxStore, connect=connect, table=table)
    path = rest.partition("?")[0]  # The options are for the application's own connections.
    if scheme == "sqlite" and path.startswith("/") and path[1:] not in ("", ":memory:"):
        path = os.path.abspath(unquote(path[1:]))
        return partial(SqliteOutboxStore, connect=partial(_connect_sqlite, path), table=table)
    raise ConfigurationError(
        "the outbox's URL is that of your own database: postgresql://host/name, "
        "sqlite:///relative.db or sqlite:////absolute.db"
    )


def _connect_sqlite(path: str) -> Any:
    import sqlite3

    # A mistyped path must not become a new, empty database.
    if not os.path.exists(path):
        raise ConfigurationError(f"the outbox's database {path} does not exist; check its URL")
    return sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", timeout=30, uri=True)


def _postgres_connector(url: str) -> Callable[[], Any]:
    from babelqueue.backends.postgres.options import Options

    parameters = Options(url).libpq

    def connect() -> Any:
        import psycopg

        # PgBouncer in transaction mode cannot follow prepared statements.
        return psycopg.connect(prepare_threshold=None, autocommit=True, **parameters)  # type: ignore[arg-type]

    return connect
