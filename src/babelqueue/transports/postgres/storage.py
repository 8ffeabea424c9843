"""`app.storage` on PostgreSQL: single messages, workers and upkeep."""

from collections.abc import Sequence

from babelqueue.backends.postgres.connection import Row
from babelqueue.backends.postgres.database import LONG_TIMEOUT, Database
from babelqueue.backends.postgres.schema import (
    BEHIND,
    DELAYED,
    EXPIRED,
    FINISHED,
    LEASED,
    READY,
    STEP,
)
from babelqueue.envelope.text import well_formed
from babelqueue.transports.postgres.admin import CLOCK, DURABILITY, STATE_NAME
from babelqueue.transports.postgres.columns import microseconds
from babelqueue.transports.postgres.scan import delete_where
from babelqueue.transports.sql.columns import to_json
from babelqueue.transports.sql.holder import HOLDER_SHIFT
from babelqueue.transports.sql.refusals import not_found
from babelqueue.transports.sql.storage import Retention, SqlStorage, check_page, stored_message
from babelqueue.transports.storage import (
    Durability,
    Maintenance,
    NoQueueError,
    StoredMessage,
    WorkerInfo,
)

# It seeks from one name to the next, so that a long queue costs no more than a short one.
_QUEUES = """
    WITH RECURSIVE names(name) AS (
        SELECT min(queue) FROM {schema}.messages
        UNION ALL
        SELECT (SELECT min(queue) FROM {schema}.messages WHERE queue > name)
        FROM names WHERE name IS NOT NULL)
    SELECT name FROM names WHERE name IS NOT NULL
"""
_SELECT = f"""
    SELECT seq, queue, {STATE_NAME}, coalesce(leased_until, rank)::float8 / 1e6, priority,
        last_error, enqueued_at::float8 / 1e6, expires_at::float8 / 1e6, died_at::float8 / 1e6,
        (SELECT name FROM {{schema}}.workers
         WHERE state = {{LEASED}} AND id = rank >> {HOLDER_SHIFT}),
        headers, body
    FROM {{schema}}.messages, {CLOCK} WHERE queue = $1 AND seq > $2 AND
"""
_END_NEXT_DELAY = """
    UPDATE {schema}.messages
    SET state = {READY}, rank = -priority, turn = nextval('{schema}.turns')
    WHERE ctid = (SELECT ctid FROM {schema}.messages WHERE queue = ANY($1) AND state = {DELAYED}
                  ORDER BY rank, seq LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING pg_notify('{schema_name}', ' ' || queue) IS NULL
"""
_WORKERS = """
    SELECT name, queue, started_at::float8 / 1e6, seen_at::float8 / 1e6, stale_at > {now}
    FROM {schema}.workers ORDER BY started_at
"""
_SIZE = """
    SELECT coalesce(sum(pg_total_relation_size(c.oid)), 0)::bigint
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = '{schema_name}' AND relname IN ('messages', 'changed_keys', 'state')
"""
_LEASE_EXPIRED = "state = {LEASED} AND leased_until <= $1"
# A pattern reads the record, since the server's JSON refuses the NUL that an error may hold.
_OLD_RETRIES = """
    collection = 'retries'
    AND substring(encode(value, 'escape') FROM '"updated_at":([0-9.]+).$')::float8 * 1e6 <= $1
"""
_STORED_AS = {
    None: (FINISHED, READY),
    "finished": (FINISHED, FINISHED),
    "expired": (EXPIRED, READY),
    "in_flight": (LEASED, LEASED),
    "delayed": (BEHIND, DELAYED),
    "ready": (BEHIND, READY),
}
"""The lowest and highest stored state of a message that is listed under each name."""
_NOT_HELD = "(state <> {LEASED} OR leased_until <= {now})"


class PostgresStorage(SqlStorage):
    def __init__(self, database: Database) -> None:
        self._database = database

    def check_exists(self) -> None:
        database = self._database
        if not database.installed_version():
            raise NoQueueError(
                f"{database.name} has no queue in the schema {database.schema.name!r}; "
                "check the URL, or create one with 'babelqueue setup'"
            )

    def queues(self) -> list[str]:
        return [name for (name,) in self._query(_QUEUES)]

    def messages(
        self, queue: str, state: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[StoredMessage]:
        check_page(state, limit)
        clause = f"""state BETWEEN $5 AND $6 AND ($3::text IS NULL OR {STATE_NAME} = $3)
                     ORDER BY seq LIMIT $4"""
        rows = self._query(_SELECT + clause, queue, after, state, limit, *_STORED_AS[state])
        return list(map(stored_message, rows))

    def inspect(self, queue: str, id: str) -> StoredMessage:
        id = well_formed(id)
        by_own_id = """queue || '' = $1 AND sha256(own_id) = sha256($3)
                       AND own_id IS NOT NULL AND died_at IS NULL"""
        # An index of random ids would halve the speed of publishing, so these are searched for.
        for clause, value in ((by_own_id, id), ("position($3 IN body) > 0", to_json(id))):
            after, page = 0, f"{_SELECT} {clause} ORDER BY seq LIMIT 100"
            while rows := self._query(page, queue, after, value.encode()):
                for message in map(stored_message, rows):
                    if message.id == id:
                        return message
                after = rows[-1][0]
        raise not_found(queue, id)

    def delete(self, queue: str, id: str) -> None:
        seq = self.inspect(queue, id).position
        if not delete_where(self._database, "queue = $1 AND seq = $2", queue, seq):
            raise not_found(queue, id)

    def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo(*row) for row in self._query(_WORKERS)]

    def end_next_delay(self, queues: Sequence[str]) -> bool:
        return bool(self._query(_END_NEXT_DELAY, list(queues)))

    def _maintain(self, retention: Retention, dry_run: bool) -> Maintenance:
        ((now,),) = self._query("SELECT {now}")
        expired_by, dead_by, retries_by = (
            0 if keep is None else now - microseconds(keep) for keep in retention
        )

        def count(table: str, condition: str, time: int) -> int:
            query = f"SELECT count(*) FROM {{schema}}.{table} WHERE {condition}"
            return int(self._query(query, time)[0][0])

        def remove(table: str, condition: str, time: int) -> int:
            if dry_run:
                return count(table, condition, time)
            step = f"""ctid = ANY(ARRAY(SELECT ctid FROM {{schema}}.{table} WHERE {condition}
                                        LIMIT {10 * STEP} FOR UPDATE SKIP LOCKED))"""
            if table == "messages":
                return sum(iter(lambda: delete_where(self._database, step, time), 0))
            delete = f"DELETE FROM {{schema}}.{table} WHERE {step} RETURNING 1"
            return sum(iter(lambda: len(self._query(delete, time)), 0))

        expiring = f"expires_at <= $1 AND {_NOT_HELD}"
        reclaimed, expired = (count("messages", each, now) for each in (_LEASE_EXPIRED, expiring))
        for queue in () if dry_run else self.queues():
            while self._query("SELECT {schema}.reclaim($1, $2)", queue, now)[0][0] == STEP:
                pass
            since = 0
            while since is not None:
                ((since,),) = self._query("SELECT {schema}.expire($1, $2, $3)", queue, since, now)
        old = "state = {EXPIRED} AND rank <= $1" + f" OR {expiring}" * dry_run
        return Maintenance(
            reclaimed=reclaimed,
            expired=expired,
            removed_finished=remove("messages", "state = {FINISHED} AND rank <= $1", now),
            removed_expired=remove("messages", old, expired_by),
            removed_dead=remove("messages", f"died_at <= $1 AND {_NOT_HELD}", dead_by),
            removed_workers=remove("workers", "stale_at <= $1", now),
            removed_retries=remove("state", _OLD_RETRIES, retries_by) if retries_by else 0,
            removed_claims=0,  # Idempotency records are among the state store's.
            removed_state=remove("state", "expires_at <= $1", now),
            freed_bytes=0 if dry_run else self._vacuum(),
        )

    def durability(self) -> Durability:
        ((fsync, commit),) = self._query(DURABILITY)
        return Durability("wal", "off" if "off" in (fsync, commit) else "full")

    def _vacuum(self) -> int:
        """The server leaves the tables that this role does not own to autovacuum."""
        ((before,),) = self._query(_SIZE)
        vacuum = "VACUUM (SKIP_LOCKED) {schema}.messages, {schema}.changed_keys, {schema}.state"
        self._database.query_without_schema(self._database.schema.sql(vacuum), timeout=LONG_TIMEOUT)
        return max(int(before - self._query(_SIZE)[0][0]), 0)

    def _query(self, template: str, *parameters: object) -> list[Row]:
        database = self._database
        return database.query(database.schema.sql(template), *parameters, timeout=LONG_TIMEOUT)
