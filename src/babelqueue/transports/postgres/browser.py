"""PostgreSQL's `Browser`."""

from collections.abc import Sequence
from typing import get_args

from babelqueue.backends.postgres import schema
from babelqueue.backends.postgres.database import LONG_TIMEOUT, Database
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.transports.admin import Scan
from babelqueue.transports.postgres.admin import CLOCK, STATE_NAME
from babelqueue.transports.postgres.scan import PostgresScan, delete_where
from babelqueue.transports.sql.browser import Due, Part, Place, Row, SqlBrowser
from babelqueue.transports.sql.holder import HOLDER_SHIFT
from babelqueue.transports.storage import Storage

_STORED: dict[Part, int] = {
    part: getattr(schema, part) for part in get_args(Part) if part != "LATE"
}
_COLUMNS = f"""
    turn, seq, enqueued_at, state, {STATE_NAME}, coalesce(leased_until, rank)::float8 / 1e6,
    expires_at::float8 / 1e6, priority, last_error,
    (SELECT name FROM {{schema}}.workers WHERE state = {{LEASED}} AND id = rank >> {HOLDER_SHIFT}),
    key, own_id, dedupe_key, headers, body
"""
_SELECT = f"SELECT rank, {_COLUMNS} FROM {{schema}}.messages, {CLOCK} WHERE "
_AT_ITS_PLACE = "queue = $1 AND state = $2 AND rank = $3 AND turn = $4"
_NOW = "(SELECT {now})"
_END_DELAY = f"""
    WITH ended AS (
        UPDATE {{schema}}.messages SET state = {{READY}}, rank = -priority,
            due_at = {{now}}, turn = nextval('{{schema}}.turns')
        WHERE {_AT_ITS_PLACE} AND state = {{DELAYED}} RETURNING queue
    ), behind AS (
        UPDATE {{schema}}.messages SET rank = {{now}}
        WHERE {_AT_ITS_PLACE} AND state = {{BEHIND}} RETURNING queue)
    SELECT pg_notify('{{schema_name}}', ' ' || queue) IS NULL
    FROM (TABLE ended UNION ALL TABLE behind) changed
"""


def _page_query(rank: str, condition: str) -> str:
    return f"""
        SELECT {rank}, {_COLUMNS} FROM (
            SELECT *, sum(octet_length(body)) OVER (ORDER BY {rank}, turn ROWS UNBOUNDED PRECEDING)
                - octet_length(body) AS before
            FROM (SELECT * FROM {{schema}}.messages
                  WHERE {condition} AND ({rank}, turn) > ($2::bigint, $3::bigint)
                  ORDER BY {rank}, turn LIMIT $4) page) counted, {CLOCK}
        WHERE before < {BATCH_BYTES} ORDER BY {rank}, turn
    """


_IN_A_STATE = {
    due: _page_query("rank", f"queue = $1 AND state = $5 {condition}")
    for due, condition in {
        None: "",
        True: f"AND rank <= {_NOW}",
        False: f"AND rank > {_NOW}",
    }.items()
}
_LATE = _page_query(
    "expires_at", f"queue || '' = $1 AND state <> {{LEASED}} AND expires_at BETWEEN $2 AND {_NOW}"
)


class PostgresBrowser(SqlBrowser):
    def __init__(self, database: Database, storage: Storage) -> None:
        super().__init__(storage)
        self._database = database

    def _rows(self, queue: str, part: Part, due: Due, after: Place | None, limit: int) -> list[Row]:
        start = (_bigint(after.rank), after.turn) if after else (-(2**62), 0)
        if part == "LATE":
            return self._select(_LATE, queue, *start, limit)
        return self._select(_IN_A_STATE[due], queue, *start, limit, _STORED[part])

    def _row(self, queue: str, place: Place) -> Row | None:
        rank = _bigint(place.rank)
        if place.part == "LATE":
            late = "queue || '' = $1 AND state <> {LEASED} AND expires_at = $2 AND turn = $3"
            rows = self._select(_SELECT + late, queue, rank, place.turn)
        else:
            state = _STORED[place.part]
            rows = self._select(_SELECT + _AT_ITS_PLACE, queue, state, rank, place.turn)
        if not rows:
            # No index has `seq`, so a message that has moved is looked for only among the leased.
            leased = "queue = $1 AND state = {LEASED} AND seq = $2"
            rows = self._select(_SELECT + leased, queue, place.seq)
        return rows[0] if rows and rows[0].seq == place.seq else None

    def _row_by_seq(self, queue: str, seq: int) -> Row | None:
        rows = self._select(_SELECT + "queue = $1 AND seq = $2 LIMIT 1", queue, seq)
        return rows[0] if rows else None

    def _part_of(self, row: Row) -> Part:
        return next(part for part, state in _STORED.items() if state == row.stored_state)

    def _scan(self, queue: str) -> Scan:
        return PostgresScan(self._database, queue)

    def _receipt(self, row: Row) -> Sequence[object]:
        place = row.stored_state, row.rank, row.turn
        return *place, row.seq, row.priority, row.own_id, row.dedupe_key

    def _delete(self, queue: str, row: Row) -> bool:
        place = row.stored_state, row.rank, row.turn
        return bool(
            delete_where(self._database, _AT_ITS_PLACE, queue, *place)
            or delete_where(self._database, "queue = $1 AND seq = $2", queue, row.seq)
        )

    def _end_delay(self, queue: str, row: Row) -> bool:
        statement = self._database.schema.sql(_END_DELAY)
        return bool(self._database.query(statement, queue, row.stored_state, row.rank, row.turn))

    def _select(self, template: str, *parameters: object) -> list[Row]:
        query = self._database.schema.sql(template)
        return list(map(Row._make, self._database.query(query, *parameters, timeout=LONG_TIMEOUT)))


def _bigint(rank: float) -> int:
    """A ref of ours has an integer here. Any other matches no row."""
    return rank if isinstance(rank, int) else 2**63 - 1
