"""What operators ask of PostgreSQL, as they do of any broker."""

from babelqueue.backends.postgres.database import LONG_TIMEOUT, Database
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.admin import Admin, Counts, Resource, Scan
from babelqueue.transports.postgres.columns import MICROSECONDS
from babelqueue.transports.postgres.scan import PostgresScan, purge

CLOCK = "(SELECT {now} AS now) clock"
STATE_NAME = """
    CASE WHEN state = {LEASED} THEN 'in_flight'
         WHEN state = {FINISHED} THEN 'finished'
         WHEN state = {EXPIRED} OR expires_at <= now THEN 'expired'
         WHEN state = {READY} OR rank <= now THEN 'ready'
         ELSE 'delayed' END
"""
"""A row's state as users know it. The query must select from `CLOCK` too."""
DURABILITY = "SELECT current_setting('fsync'), current_setting('synchronous_commit')"

_COUNT = f"""
    SELECT {STATE_NAME}, count(*),
        max(now - greatest(enqueued_at, due_at, CASE WHEN state <> {{READY}} THEN rank END))
            FILTER (WHERE state <> {{LEASED}})
    FROM {{schema}}.messages, {CLOCK} WHERE queue = $1 AND state > {{FINISHED}} GROUP BY 1
"""


class PostgresAdmin(Admin):
    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, queue: str) -> Counts:
        rows = self._database.query(self._database.schema.sql(_COUNT), queue, timeout=LONG_TIMEOUT)
        counts = {state: count for state, count, _ in rows}
        ages = [max(age, 0) / MICROSECONDS for state, _, age in rows if state == "ready"]
        return Counts(
            ready=counts.get("ready", 0),
            delayed=counts.get("delayed", 0),
            in_flight=counts.get("in_flight", 0),
            expired=counts.get("expired", 0),
            oldest_age=ages[0] if ages else None,
        )

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        return PostgresScan(self._database, check_queue_name(queue))

    def purge(self, queue: str) -> int:
        return purge(self._database, check_queue_name(queue))

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        database = self._database
        existed = database.installed_version() == database.schema.version
        if not (existed or dry_run):
            database.connect().close()
        return [Resource("schema", database.schema.name, existed)]

    def setup_script(self) -> str:
        return f"BEGIN;\n\n{self._database.schema.script()}\nCOMMIT;\n"

    def risks(self) -> list[str]:
        try:
            (values,) = self._database.query_without_schema(DURABILITY)
        except BabelQueueError:
            return []
        return [
            f"PostgreSQL has {name} = off, so a crash can lose messages that it accepted; "
            "turn it on"
            for name, value in zip(("fsync", "synchronous_commit"), values, strict=True)
            if value == "off"
        ]
