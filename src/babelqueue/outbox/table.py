"""The outbox's table: its definition, and how a publish adds rows on a caller's connection."""

import logging
import time
from collections.abc import Sequence

import msgspec

from babelqueue.core.messages import Outgoing
from babelqueue.envelope.subclasses import as_base
from babelqueue.exceptions import ConfigurationError
from babelqueue.outbox.rows import key_digest, options_of
from babelqueue.outbox.store import DEFAULT_TABLE
from babelqueue.transports.direct import Dialect, ReadOnlyError, Statement, Work, command

log = logging.getLogger("babelqueue.outbox")

_ID_TYPES = {
    "postgresql": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    # Without AUTOINCREMENT ids are used again, and a stalled relay could delete an unsent row.
    "sqlite": "INTEGER PRIMARY KEY AUTOINCREMENT",
}
_PUBLISH_COLUMNS = ("options TEXT NOT NULL DEFAULT ''", "key_digest TEXT")
"""A table that has only ever held finished envelopes may lack these."""

# The rows come as one JSON text, which every driver passes quickly and in the same way.
_INSERT = f"""
    INSERT INTO {DEFAULT_TABLE}
        (queue, body, options, key_digest, attempts, last_error, holder, due_at)
"""
_POSTGRES_INSERT = f"""{_INSERT}
    SELECT q, b, o, k, 0, '', '', 0
    FROM json_to_recordset($1::text::json) AS new (q text, b text, o text, k text)
"""
_SQLITE_INSERT = f"""{_INSERT}
    SELECT json_extract(value, '$.q'), json_extract(value, '$.b'), json_extract(value, '$.o'),
           json_extract(value, '$.k'), 0, '', '', 0
    FROM json_each(?)
"""
# An error would abort the caller's transaction, so whatever can be foreseen is asked first. Unlike
# a query on the catalog, these functions also see a table that is newer than the snapshot.
_POSTGRES_STATE = Statement(f"""
    SELECT t IS NOT NULL,
           to_regclass((pg_identify_object('pg_class'::regclass, t, 0)).identity || '_key')
               IS NOT NULL
               OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = t AND attname = 'key_digest'),
           has_table_privilege(t, 'INSERT'), current_setting('transaction_read_only') = 'on'
    FROM to_regclass('{DEFAULT_TABLE}') AS t
""")
_LOCK_TIMEOUT = "2s"
"""Creating the table waits no longer, since the lock's holder may be waiting for this thread."""


def definition(dialect: Dialect, table: str, *, exists: bool = False) -> list[str]:
    """The statements that create the table, or add what `publish` needs to one that `exists`."""
    index = (
        f"CREATE INDEX IF NOT EXISTS {quote(table[:59] + '_key')} ON {quote(table)}"
        " (key_digest, due_at) WHERE key_digest IS NOT NULL"
    )
    if exists:
        add = "ADD COLUMN IF NOT EXISTS" if dialect == "postgresql" else "ADD COLUMN"
        return [*(f"ALTER TABLE {quote(table)} {add} {each}" for each in _PUBLISH_COLUMNS), index]
    create = (
        f"CREATE TABLE IF NOT EXISTS {quote(table)} (id {_ID_TYPES[dialect]},"
        " queue TEXT NOT NULL, body TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0,"
        " last_error TEXT NOT NULL DEFAULT '', holder TEXT NOT NULL DEFAULT '',"
        f" due_at DOUBLE PRECISION NOT NULL DEFAULT 0, {', '.join(_PUBLISH_COLUMNS)},"
        " UNIQUE (due_at, id))"
    )
    return [create, index]


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def save(messages: Sequence[Outgoing], dialect: Dialect) -> Work[None]:
    """Add a row for each message, all or none. A missing or old table is mended first."""
    now = time.time()
    rows = msgspec.json.encode(
        [
            {
                "q": message.queue,
                "b": message.body.decode(),
                "o": options_of(message, now, is_announced=True),
                "k": key_digest(message),
            }
            for message in messages
        ],
        enc_hook=as_base,
    ).decode()
    return _save_in_sqlite(rows) if dialect == "sqlite" else _save_in_postgres(rows)


def _save_in_sqlite(rows: str) -> Work[None]:
    # The write comes first, because SQLite does not wait for the lock once a transaction has read.
    try:
        yield command(_SQLITE_INSERT, rows)
        return
    except Exception as error:
        if not (reason := _reason(error)).startswith(("no such table", f"table {DEFAULT_TABLE}")):
            raise
    exists = not reason.startswith("no such table")
    for sql in definition("sqlite", DEFAULT_TABLE, exists=exists):
        try:
            yield command(sql)
        except Exception as error:
            if not _reason(error).startswith("duplicate column"):  # Another process added it.
                raise
    yield command(_SQLITE_INSERT, rows)
    if not exists:
        _report_creation()


def _save_in_postgres(rows: str) -> Work[None]:
    exists, is_current, may_insert, is_read_only = (yield _POSTGRES_STATE)[0]
    if is_read_only:
        raise ReadOnlyError
    if exists and not may_insert:
        raise ConfigurationError(
            f"the role of connection= may not write to the outbox; run "
            f"GRANT INSERT ON {DEFAULT_TABLE} TO that role"
        )
    if not (exists and is_current):
        yield from _make_in_postgres(exists)
    yield command(_POSTGRES_INSERT, rows)


def _make_in_postgres(exists: bool) -> Work[None]:
    """In the caller's transaction, which a failure leaves as it was."""
    statements = definition("postgresql", DEFAULT_TABLE, exists=exists)
    timeout, is_public = (
        yield Statement("SELECT current_setting('lock_timeout'), current_schema() = 'public'")
    )[0]
    if not exists and not is_public:
        reason = "search_path does not begin with public, so a relay might never find it"
        raise _cannot_make(statements, exists, reason)
    # A savepoint needs a transaction. We are in one if a local setting outlasts its statement.
    set_timeout = "SELECT set_config('lock_timeout', $1, true)"
    yield Statement("SELECT set_config('babelqueue.in_transaction', 'yes', true)")
    marker = (yield Statement("SELECT current_setting('babelqueue.in_transaction')"))[0][0]
    if in_transaction := marker == "yes":
        yield command("SAVEPOINT babelqueue")
    try:
        yield command(
            f"DO $do$ BEGIN SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}';"
            f" {'; '.join(statements)}; END $do$"
        )
    except Exception as error:
        if in_transaction:
            yield command("ROLLBACK TO SAVEPOINT babelqueue")
            yield command("RELEASE SAVEPOINT babelqueue")
        if all((yield _POSTGRES_STATE)[0][:3]):  # Another transaction made it meanwhile.
            return
        raise _cannot_make(statements, exists, _reason(error)) from None
    if in_transaction:
        yield Statement(set_timeout, (timeout,))
        yield command("RELEASE SAVEPOINT babelqueue")
    if not exists:
        _report_creation()


def _cannot_make(statements: list[str], exists: bool, reason: str) -> ConfigurationError:
    problem = "lacks columns that cannot be added" if exists else "is missing, and cannot be made"
    return ConfigurationError(
        f"the table {DEFAULT_TABLE} {problem} here ({reason}); nothing was published. "
        f"Have its owner run: {'; '.join(statements)};"
    )


def _report_creation() -> None:
    log.warning(
        "connection= is not to the broker's database, so its messages wait in the new table %s "
        "until `babelqueue relay` or a worker with outbox= sends them",
        DEFAULT_TABLE,
    )


def _reason(error: Exception) -> str:
    """The driver's own first line. SQLAlchemy's text and later lines may quote a payload."""
    return str(getattr(error, "orig", error)).partition("\n")[0]
