"""Reads a queue's rows page by page, without leasing them, and deletes rows."""

import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from sqlite3 import Connection

from babelqueue.backends.sqlite.database import Database
from babelqueue.backends.sqlite.schema import BEHIND, DELAYED, READY
from babelqueue.core.batching import take_batch
from babelqueue.core.messages import Delivery, Duplicates, Outgoing
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.sqlite import timers
from babelqueue.transports.sqlite.lapses import count_of
from babelqueue.transports.sqlite.redriving import with_original_options

_WAITING = f"state IN ({READY}, {DELAYED}, {BEHIND})"
_NEWEST = f"SELECT max(seq) FROM messages WHERE queue = ? AND {_WAITING}"
_PAGE = f"""
    SELECT rank, seq, enqueued_at, body, headers, key, lapses FROM messages INDEXED BY in_turn
    WHERE queue = :queue AND state = :state AND {{}} AND +seq <= :newest
        AND coalesce(expires_at > :now, 1)
    ORDER BY rank, seq LIMIT {timers.STEP}
"""
# Two queries, because SQLite would not seek to the middle of a rank for the two together.
_REST_OF_THE_RANK = _PAGE.format("rank = :rank AND seq > :seq")
_LATER_RANKS = _PAGE.format("rank > :rank AND rank <= :last_rank")
# A deleted row's `seq` can be given to a new one.
_REMOVE = f"DELETE FROM messages WHERE seq = ? AND enqueued_at = ? AND queue = ? AND +{_WAITING}"
_PURGE = f"""
    DELETE FROM messages WHERE seq IN (
        SELECT seq FROM messages WHERE queue = ? AND {_WAITING} AND +seq <= ? LIMIT {timers.STEP})
    RETURNING key
"""


class SqliteScan(Scan):
    """A receipt is the row's rank, `seq` and time of arrival."""

    def __init__(self, database: Database, queue: str, newest: int | None = None) -> None:
        self._database = database
        self._queue = queue
        self._began = time.time()
        self._newest = _newest(database, queue) if newest is None else newest

    def __iter__(self) -> Iterator[list[Delivery]]:
        for state in (READY, DELAYED, BEHIND):
            rank, seq = -math.inf, 0
            while batch := self._database.run(partial(self._page, state, rank, seq)):
                rank, seq, _ = batch[-1].receipt
                yield batch

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        def delete(connection: Connection) -> None:
            connection.executemany(_REMOVE, [(*d.receipt[1:], self._queue) for d in deliveries])
            timers.unblock(connection, self._queue, [delivery.key for delivery in deliveries])

        self._database.write(delete)

    def forward(
        self, copies: Mapping[Delivery, Outgoing], transport: Destination
    ) -> Duplicates | None:
        return transport.send(self._database.run(partial(with_original_options, copies)))

    def _page(self, state: int, rank: float, seq: int, connection: Connection) -> list[Delivery]:
        arguments = {
            "queue": self._queue,
            "state": state,
            "rank": rank,
            "seq": seq,
            "last_rank": math.inf if state == READY else self._began,
            "newest": self._newest,
            "now": self._began,
        }

        def deliveries() -> Generator[Delivery, None, None]:
            for query in (_REST_OF_THE_RANK, _LATER_RANKS):
                with closing(connection.execute(query, arguments)) as rows:
                    for *receipt, body, headers, key, lapses in rows:
                        yield Delivery(
                            body, receipt, decode_headers(headers), key, count_of(lapses)
                        )

        with closing(deliveries()) as found:
            return take_batch(found, lambda delivery: len(delivery.body), timers.STEP)


def purge(database: Database, queue: str) -> int:
    def step(connection: Connection) -> int:
        keys = [key for (key,) in connection.execute(_PURGE, (queue, newest)).fetchall()]
        timers.unblock(connection, queue, keys)
        return len(keys)

    newest = _newest(database, queue)
    return database.write_in_steps(step)


def _newest(database: Database, queue: str) -> int:
    return database.read(lambda db: db.execute(_NEWEST, (queue,)).fetchone()[0]) or 0
