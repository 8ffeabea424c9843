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

# The counts read only indexes. The age goes by the first message of each priority, and the first
# whose delay is over.
_COUNT = """
    WITH RECURSIVE clock AS MATERIALIZED (SELECT {now} AS now),
    stored AS NOT MATERIALIZED (SELECT * FROM {schema}.messages WHERE queue = $1),
    live AS NOT MATERIALIZED (
        SELECT state, rank, turn, greatest(enqueued_at, due_at) AS since FROM stored
        WHERE (expires_at <= (TABLE clock)) IS NOT TRUE),
    firsts AS (
        (SELECT rank, since FROM live WHERE state = {READY} ORDER BY rank, turn LIMIT 1)
        UNION ALL
        SELECT next.* FROM firsts, LATERAL (
            SELECT rank, since FROM live WHERE state = {READY} AND rank > firsts.rank
            ORDER BY rank, turn LIMIT 1) next),
    late AS (
        SELECT count(*) FILTER (WHERE state = {READY} OR rank <= (TABLE clock)) AS ready,
            count(*) AS total
        FROM {schema}.messages WHERE queue || '' = $1 AND expires_at <= (TABLE clock)
            AND state <> {LEASED} AND state <> {FINISHED})
    SELECT (SELECT count(*) FROM stored WHERE state = {READY}) - late.ready
            + (SELECT count(*) FROM stored
               WHERE state IN ({DELAYED}, {BEHIND}) AND rank <= (TABLE clock)),
        (SELECT count(*) FROM stored WHERE state IN ({DELAYED}, {BEHIND}) AND rank > (TABLE clock))
            - (late.total - late.ready),
        (SELECT count(*) FROM stored WHERE state = {LEASED}),
        (SELECT count(*) FROM stored WHERE state = {EXPIRED}) + late.total,
        (TABLE clock) - least(
            (SELECT min(since) FROM (TABLE firsts LIMIT 1000) bounded),
            (SELECT greatest(since, rank) FROM live
             WHERE state = {DELAYED} AND rank <= (TABLE clock) ORDER BY rank, turn LIMIT 1),
            (SELECT greatest(since, rank) FROM live
             WHERE state = {BEHIND} AND rank <= (TABLE clock) ORDER BY rank, turn LIMIT 1))
    FROM late
"""


class PostgresAdmin(Admin):
    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, queue: str) -> Counts:
        rows = self._database.query(self._database.schema.sql(_COUNT), queue, timeout=LONG_TIMEOUT)
        ((ready, delayed, in_flight, expired, age),) = rows
        oldest_age = None if age is None else max(age, 0) / MICROSECONDS
        return Counts(ready, delayed, in_flight, expired, oldest_age)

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
