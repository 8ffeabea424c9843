"""Reads a queue's rows page by page, without leasing them, and deletes rows."""

from collections.abc import Iterator, Mapping, Sequence

from babelqueue.backends.postgres.arrays import integers
from babelqueue.backends.postgres.database import LONG_TIMEOUT, Database
from babelqueue.backends.postgres.schema import BEHIND, DELAYED, READY
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery, Duplicates, Outgoing
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.sql.redriving import with_options

_FIRST = -(2**62), 0
_START = "SELECT {now}, last_value FROM {schema}.turns"
_PAGE = """
    SELECT body, headers, key, lapses, state, rank, turn, seq, priority, own_id, dedupe_key FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY rank, turn) - octet_length(body) AS before
        FROM (SELECT * FROM {schema}.messages
              WHERE queue = $1 AND state = $2 AND (rank, turn) > ($3, $4) AND rank <= $5
                  AND turn + 0 <= $6 AND (expires_at <= $5) IS NOT TRUE
              ORDER BY rank, turn LIMIT {STEP}) page) counted
    WHERE before < $7 ORDER BY rank, turn
"""
# The state is checked again in case a worker claims the row meanwhile.
_AT_THEIR_PLACES = """
    state >= {BEHIND} AND ctid = ANY(ARRAY(
        SELECT found.ctid
        FROM unnest($2::smallint[], $3::bigint[], $4::bigint[]) place(state, rank, turn), LATERAL (
            SELECT ctid FROM {schema}.messages
            WHERE queue = $1 AND (state, rank, turn) = (place.state, place.rank, place.turn)
            OFFSET 0) found))
"""
_WAITING = "queue = $1 AND state >= {BEHIND}"
_PURGED = """
    ctid = ANY(ARRAY(SELECT ctid FROM {schema}.messages
                     WHERE queue = $1 AND state >= {BEHIND} AND seq <= $2
                     LIMIT 10 * {STEP} FOR UPDATE SKIP LOCKED))
"""


class PostgresScan(Scan):
    """A receipt is the row's state, rank, turn and `seq`, then its priority and two names."""

    def __init__(self, database: Database, queue: str) -> None:
        self._database = database
        self._queue = queue
        ((self._began, self._newest),) = database.query(database.schema.sql(_START))

    def __iter__(self) -> Iterator[list[Delivery]]:
        database = self._database
        for state in (READY, DELAYED, BEHIND):
            after: Sequence[int] = _FIRST
            while rows := database.query(
                database.schema.sql(_PAGE),
                *(self._queue, state, *after, self._began, self._newest, BATCH_BYTES),
                timeout=LONG_TIMEOUT,
            ):
                after = rows[-1][5:7]
                yield [
                    Delivery(body, receipt, decode_headers(headers), key, lapses or 0)
                    for body, headers, key, lapses, *receipt in rows
                ]

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        states, ranks, turns, seqs = (
            integers([each.receipt[column] for each in deliveries]) for column in range(4)
        )
        database, queue = self._database, self._queue
        if delete_where(database, _AT_THEIR_PLACES, queue, states, ranks, turns) < len(deliveries):
            # Some have become ready since, and only a search of the whole queue can find them.
            delete_where(database, _WAITING + " AND seq = ANY($2)", queue, seqs)

    def forward(
        self, copies: Mapping[Delivery, Outgoing], transport: Destination
    ) -> Duplicates | None:
        restored = []
        for delivery, copy in copies.items():
            priority, *names = delivery.receipt[4:]
            restored.append(with_options(copy, priority, *[n and n.decode() for n in names]))
        return transport.send(restored)


def purge(database: Database, queue: str) -> int:
    ((_, newest),) = database.query(database.schema.sql(_START))
    return sum(iter(lambda: delete_where(database, _PURGED, queue, newest), 0))


def delete_where(database: Database, condition: str, *parameters: object) -> int:
    """Delete messages, let the next of each one's key go, and return how many there were."""
    statement = f"""
        WITH gone AS (DELETE FROM {{schema}}.messages WHERE {condition} RETURNING queue, key),
        noted AS (INSERT INTO {{schema}}.changed_keys (changed_at, queue, key)
                  SELECT {{now}}, queue, key FROM gone WHERE key IS NOT NULL GROUP BY queue, key)
        SELECT count(*) FROM gone
    """
    ((count,),) = database.query(database.schema.sql(statement), *parameters, timeout=LONG_TIMEOUT)
    return int(count)
