"""Inserts messages on a caller's own connection, if that is to the queue's database."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from babelqueue.backends.postgres.database import Database
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.transports.direct import DirectInsert, ReadOnlyError, Statement, Work
from babelqueue.transports.postgres.inserting import Inserter

RECHECK_AFTER = 60.0
"""Seconds for which a comparison stands. The broker's address may move to another server."""
_MAX_REMEMBERED = 1_000

# An error would abort the caller's transaction, so this reads only catalogs. It gives only numbers
# and booleans, which every driver and encoding return alike.
_STATE = """
    SELECT d.oid::bigint, (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::bigint,
        hashtextextended((IDENTITY), 0), current_setting('transaction_read_only') = 'on',
        (SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'INSERT')
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.relname = 'messages' AND n.nspname = '{schema_name}'),
        to_regclass('babelqueue_outbox') IS NOT NULL
    FROM pg_database d WHERE d.datname = current_database()
"""


class _State(NamedTuple):
    database: int
    server_start: int
    identity: int | None
    """Of the queue's schema. None if the transaction cannot see one."""
    is_read_only: bool
    may_insert: bool | None
    has_outbox: bool

    @property
    def place(self) -> tuple[int, int, int | None]:
        return self.database, self.server_start, self.identity


class PostgresDirectInsert(DirectInsert):
    dialect = "postgresql"

    def __init__(self, database: Database, inserter: Inserter) -> None:
        self._database = database
        self._inserter = inserter
        schema = database.schema
        self._state = Statement(
            schema.sql(_STATE).replace("(IDENTITY)", f"({schema.identity_query})")
        )
        self._compared: dict[object, tuple[bool, float]] = {}
        """For each place: whether the queue is there, and when that was checked."""

    def insert(self, messages: Sequence[Outgoing]) -> Work[Duplicates | None]:
        theirs = _State(*(yield self._state)[0])
        if theirs.is_read_only:
            raise ReadOnlyError
        is_ours, checked_at = self._compared.get(theirs.place, (None, 0.0))
        if is_ours is None or time.monotonic() - checked_at > RECHECK_AFTER:
            is_ours = yield partial(self._compare, theirs, is_ours)
        if not is_ours:
            return None
        if theirs.identity is None:  # The comparison has just created the schema.
            theirs = _State(*(yield self._state)[0])
        self._require_access(theirs)
        rows = yield Statement(self._inserter.statement, self._inserter.arguments(messages))
        return self._inserter.outcome(messages, rows[0][0])

    def _compare(self, theirs: _State, earlier: bool | None) -> bool:
        """Whether the caller's database is the broker's. This creates the schema if need be."""
        database = self._database
        try:
            database.query(database.schema.sql("SELECT version FROM {schema}.format"))
            ours = _State(*database.query(self._state.sql)[0])
            is_ours = theirs.place in (ours.place, ours._replace(identity=None).place)
        except TransportError:
            # An outbox must work while the broker is down, but a guess could strand the message.
            if earlier is None and (theirs.identity is not None or not theirs.has_outbox):
                raise
            is_ours = bool(earlier)
        if len(self._compared) >= _MAX_REMEMBERED:
            self._compared.clear()
        if theirs.identity is not None or not is_ours:
            self._compared[theirs.place] = is_ours, time.monotonic()
        return is_ours

    def _require_access(self, theirs: _State) -> None:
        schema = self._database.schema.name
        if theirs.identity is None:
            raise ConfigurationError(
                f"the schema {schema!r} is newer than this transaction's snapshot, so nothing was "
                "published; try the transaction again, and in future run 'babelqueue setup' first"
            )
        if not theirs.may_insert:
            raise ConfigurationError(
                f"the role of connection= may not write to the schema {schema!r}, so nothing was "
                "published; give it the same grants as the role in the broker's URL"
            )
