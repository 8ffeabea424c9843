"""The embedded queue's `Browser`."""

import math
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from sqlite3 import Connection
from typing import get_args

from babelqueue.backends.sqlite import schema
from babelqueue.backends.sqlite.database import Database
from babelqueue.core.batching import take_batch
from babelqueue.transports.admin import Scan
from babelqueue.transports.sql.browser import Due, Part, Place, Row, SqlBrowser
from babelqueue.transports.sqlite.inspection import HOLDER, STATE, delete_row
from babelqueue.transports.sqlite.scan import SqliteScan
from babelqueue.transports.sqlite.timers import PAST_ITS_TTL
from babelqueue.transports.storage import Storage

_STORED: dict[Part, int] = {
    part: getattr(schema, part) for part in get_args(Part) if part != "LATE"
}
_COLUMNS = f"""
    seq, seq, enqueued_at, state, {STATE}, rank, expires_at, priority, last_error, {HOLDER},
    key, own_id, dedupe_key, headers, body
"""
_BY_SEQ = f"SELECT rank, {_COLUMNS} FROM messages WHERE seq = :seq AND +queue = :queue"
_END_DELAY = """
    UPDATE messages SET rank = :now
    WHERE seq = :seq AND enqueued_at = :enqueued_at AND +state = :state AND +rank > :now
"""


def _page_queries(index: str, rank: str, condition: str) -> list[str]:
    """Two, because SQLite would not seek to the middle of a rank for the two together."""
    select = f"""SELECT {rank}, {_COLUMNS} FROM messages INDEXED BY {index}
                 WHERE queue = :queue AND {condition} AND """
    return [
        f"{select} {rank} = :rank AND seq > :seq ORDER BY seq",
        f"{select} {rank} > :rank AND {rank} <= :last ORDER BY {rank}, seq",
    ]


_IN_A_STATE = _page_queries("in_turn", "rank", "state = :state")
_LATE = _page_queries("by_expiry", "expires_at", PAST_ITS_TTL)


class SqliteBrowser(SqlBrowser):
    def __init__(self, database: Database, storage: Storage) -> None:
        super().__init__(storage)
        self._database = database

    def _rows(self, queue: str, part: Part, due: Due, after: Place | None, limit: int) -> list[Row]:
        now = time.time()
        start = (after.rank, after.turn) if after else (-math.inf, 0)
        rank, seq = max(start, (now, 2**63 - 1)) if due is False else start
        arguments = {"queue": queue, "state": _STORED.get(part), "rank": rank, "seq": seq}
        arguments |= {"now": now, "last": now if due else math.inf}

        def rows(connection: Connection) -> Generator[Row, None, None]:
            for query in _LATE if part == "LATE" else _IN_A_STATE:
                with closing(connection.execute(query, arguments)) as found:
                    yield from map(Row._make, found)

        def read(connection: Connection) -> list[Row]:
            with closing(rows(connection)) as found:
                return take_batch(found, lambda row: len(row.body), limit)

        return self._database.read(read)

    def _row_by_seq(self, queue: str, seq: int) -> Row | None:
        arguments = {"queue": queue, "seq": seq, "now": time.time()}
        rows = self._database.read(lambda db: db.execute(_BY_SEQ, arguments).fetchall())
        return Row._make(rows[0]) if rows else None

    def _part_of(self, row: Row) -> Part:
        return next(part for part, state in _STORED.items() if state == row.stored_state)

    def _scan(self, queue: str) -> Scan:
        return SqliteScan(self._database, queue, newest=0)

    def _receipt(self, row: Row) -> Sequence[object]:
        return row.rank, row.seq, row.enqueued_at

    def _delete(self, queue: str, row: Row) -> bool:
        return self._database.write(lambda db: delete_row(db, row.seq, row.enqueued_at))

    def _end_delay(self, queue: str, row: Row) -> bool:
        arguments = {"seq": row.seq, "enqueued_at": row.enqueued_at, "state": row.stored_state}
        arguments["now"] = time.time()
        return bool(self._database.write(lambda db: db.execute(_END_DELAY, arguments).rowcount))
