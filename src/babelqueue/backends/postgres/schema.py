"""The tables and functions in our schema, and how an older format is brought up to date."""

from collections.abc import Sequence
from importlib.resources import files

from psycopg import errors

from babelqueue.backends.postgres.connection import Connection
from babelqueue.exceptions import ConfigurationError

# A message's state, and what its `rank` holds in that state. Times are Unix microseconds.
FINISHED = 0  # until when it is kept
EXPIRED = 1  # when it expired
LEASED = 2  # its lease's number
BEHIND = 3  # when it is due, or 0; it is not yet the turn of this message of its key
DELAYED = 4  # when it is due
READY = 5  # minus its priority. Last, since appending at an index's end is cheapest.

STEP = 2_000
"""The most rows that one statement of upkeep changes."""

# Step n takes the tables from version n to n + 1. Never edit a released step: add one. A change to
# a function also needs a step, which may be empty. Functions are replaced after the last step.
MIGRATIONS: Sequence[str] = ["tables_1.sql"]
FUNCTIONS = ["inserting.sql", "timers.sql", "claiming.sql", "settling.sql", "state.sql"]

_MACROS = {
    "FINISHED": FINISHED,
    "EXPIRED": EXPIRED,
    "LEASED": LEASED,
    "BEHIND": BEHIND,
    "DELAYED": DELAYED,
    "READY": READY,
    "STEP": STEP,
    "now": "(date_part('epoch', clock_timestamp()) * 1e6)::bigint",
    # A queue goes from empty to millions of rows faster than its statistics are gathered, and a
    # function keeps its plans. So each is planned once, and can only go through an index.
    "fixed_plans": """SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET enable_hashjoin = off SET enable_mergejoin = off""",
}


class Schema:
    def __init__(self, name: str) -> None:
        self.name = name
        self.version = len(MIGRATIONS)
        """The format that this release writes."""
        self.identity_query = self.sql(_IDENTITY)
        """Gives one text, which is equal on two connections only if they reach the same queue.

        It has no parameters, reads only catalogs, and so fails in no database and for no role.
        The text is NULL where the schema is missing. It changes when the server restarts.
        """

    def sql(self, template: str) -> str:
        """Fills in {schema}, quoted, and the macros, such as {now} and {READY}."""
        return template.format(schema=f'"{self.name}"', schema_name=self.name, **_MACROS)

    def script(self, installed: int = 0) -> str:
        """The SQL that takes the schema from version `installed` to ours. Run it atomically."""
        if installed == self.version:
            return ""
        folder = files(__package__) / "sql"
        parts = [(folder / name).read_text() for name in (*MIGRATIONS[installed:], *FUNCTIONS)]
        parts.append(f"UPDATE {{schema}}.format SET version = {self.version};\n")
        return self.sql("\n".join(parts))

    def installed_version(self, connection: Connection) -> int:
        """0 if it has not been created. Refuses a format from a newer release."""
        # A scan of the catalog, unlike a look-up by name, sees what was committed just now.
        exists = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'format'"
        if not connection.query(exists, self.name):
            return 0
        ((version,),) = connection.query(self.sql("SELECT max(version) FROM {schema}.format"))
        self.refuse_newer(version)
        return int(version)

    def refuse_newer(self, version: int) -> None:
        if version > self.version:
            raise ConfigurationError(
                f"the schema {self.name!r} has format version {version}, and this release reads "
                f"up to version {self.version}; upgrade babelqueue"
            )

    def migrate(self, connection: Connection) -> None:
        """In one transaction, so that an interruption changes nothing. Close it after an error."""
        if (installed := self.installed_version(connection)) == self.version:
            return
        connection.run_script(self.sql(_BEGIN_MIGRATION))
        try:
            connection.run_script(self.script(self.installed_version(connection)) + "COMMIT")
        except errors.InsufficientPrivilege as error:
            found = f"has format version {installed}" if installed else "is not set up"
            raise ConfigurationError(
                f"the schema {self.name!r} {found}, and this role may not bring it to version "
                f"{self.version} ({error.diag.message_primary}); run 'babelqueue setup' as a role "
                "that may"
            ) from None
        except (errors.DuplicateTable, errors.DuplicateObject) as error:
            raise ConfigurationError(
                f"the schema {self.name!r} is another program's ({error.diag.message_primary}); "
                "give the queue its own with ?schema="
            ) from None


_BEGIN_MIGRATION = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT pg_advisory_xact_lock(hashtextextended('babelqueue migrates {schema_name}', 0))
"""
# The comment is random. A dump or a TEMPLATE copies it, but into a database with another oid. A
# physical backup copies the oid too, but into a server that started at another microsecond.
_IDENTITY = """
    SELECT (
        SELECT concat_ws(' ', pg_catalog.obj_description(c.oid, 'pg_class'), d.oid, c.oid,
                         extract(epoch FROM pg_catalog.pg_postmaster_start_time()))
        FROM pg_catalog.pg_class c, pg_catalog.pg_namespace n, pg_catalog.pg_database d
        WHERE c.relname = 'format' AND c.relnamespace = n.oid AND n.nspname = '{schema_name}'
            AND d.datname = pg_catalog.current_database())
"""
