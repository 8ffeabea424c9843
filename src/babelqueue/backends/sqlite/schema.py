"""The file format, and how an older file is brought up to date."""

import sqlite3
from collections.abc import Sequence

from babelqueue.exceptions import ConfigurationError

APPLICATION_ID = int.from_bytes(b"BblQ")

# A message's state, and what its `rank` holds in that state.
READY = 0  # minus its priority
DELAYED = 1  # when it is due
LEASED = 2  # when the lease lapses
BEHIND = 3  # when it is due; an earlier message with its key is unfinished
EXPIRED = 4  # when it expired
FINISHED = 5  # until when it is kept

# Step n takes a file from version n to n + 1. Never edit a released step: add one.
MIGRATIONS: Sequence[Sequence[str]] = [
    [
        """CREATE TABLE messages (
            seq INTEGER PRIMARY KEY,
            queue TEXT NOT NULL,
            state INTEGER NOT NULL,
            rank REAL NOT NULL,
            lease INTEGER,
            lapses INTEGER NOT NULL DEFAULT 0,
            priority INTEGER NOT NULL DEFAULT 0,
            enqueued_at REAL NOT NULL,
            due_at REAL,
            expires_at REAL,
            died_at REAL,
            last_error TEXT,
            own_id TEXT,
            dedupe_key TEXT,
            key BLOB,
            headers TEXT,
            body BLOB NOT NULL
        )""",
        # Whatever is next in any state is at the start of a range, however long the others are.
        "CREATE INDEX in_turn ON messages (queue, state, rank)",
        # Partial, so that a message pays only for the options that it uses.
        "CREATE INDEX by_key ON messages (queue, key) WHERE key IS NOT NULL",
        """CREATE INDEX by_expiry ON messages (queue, expires_at)
            WHERE expires_at IS NOT NULL AND state != 2""",
        "CREATE INDEX by_death ON messages (died_at) WHERE died_at IS NOT NULL",
        "CREATE UNIQUE INDEX by_own_id ON messages (queue, own_id) WHERE own_id IS NOT NULL",
        """CREATE UNIQUE INDEX by_dedupe_key ON messages (queue, dedupe_key)
            WHERE dedupe_key IS NOT NULL""",
        "CREATE TABLE pending (queue TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID",
        """CREATE TABLE workers (
            id INTEGER PRIMARY KEY,
            queue TEXT NOT NULL,
            name TEXT NOT NULL,
            started_at REAL NOT NULL,
            seen_at REAL NOT NULL,
            stale_at REAL NOT NULL
        )""",
        """CREATE TABLE retries (
            key TEXT PRIMARY KEY,
            attempts INTEGER NOT NULL,
            exhausted INTEGER NOT NULL DEFAULT 0,
            last_error TEXT,
            updated_at REAL NOT NULL
        ) WITHOUT ROWID""",
        """CREATE TABLE claims (
            key TEXT PRIMARY KEY,
            holder TEXT,
            result BLOB,
            expires_at REAL NOT NULL
        ) WITHOUT ROWID""",
        "CREATE INDEX claims_by_expiry ON claims (expires_at)",
    ],
]

# The state store adds its table on first use. That is no new version of the format, because a
# release that does not know the table can still share the file.
STATE_TABLE = """
    CREATE TABLE IF NOT EXISTS state (
        collection TEXT NOT NULL,
        partition TEXT NOT NULL,
        name TEXT NOT NULL,
        expires_at REAL NOT NULL,
        version BLOB NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (collection, partition, name)
    );
    CREATE INDEX IF NOT EXISTS state_by_expiry ON state (expires_at);
"""


def version_of(connection: sqlite3.Connection, name: str) -> int:
    """0 for a new file. Refuses another program's database, and one from a newer release."""
    owner, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise ConfigurationError(
            f"{name} is another program's database; give the queue its own file"
        )
    if version > len(MIGRATIONS):
        raise ConfigurationError(
            f"{name} has format version {version}, and this release reads up to version "
            f"{len(MIGRATIONS)}; upgrade babelqueue"
        )
    return int(version)


def migrate(connection: sqlite3.Connection, name: str) -> None:
    """In one transaction, so that an interruption leaves the old file whole."""
    if version_of(connection, name) == len(MIGRATIONS):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[version_of(connection, name) :]:
            for statement in step:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
