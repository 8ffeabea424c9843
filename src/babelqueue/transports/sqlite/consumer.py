"""Leases rows, and settles them only while the lease is still this consumer's."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

from babelqueue.backends.sqlite.database import POLL, Database
from babelqueue.backends.sqlite.schema import DELAYED, LEASED, READY
from babelqueue.core.batching import take_batch
from babelqueue.core.messages import Action, Delivery, Duplicates, Outgoing, Settlement
from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.sql.consumer import SqlConsumer
from babelqueue.transports.sqlite import settling, timers
from babelqueue.transports.sqlite.fairness import DueShare
from babelqueue.transports.sqlite.heartbeat import Heartbeat
from babelqueue.transports.sqlite.idle import IdleConsumers
from babelqueue.transports.sqlite.inserting import insert
from babelqueue.transports.sqlite.lapses import note_reservation
from babelqueue.transports.sqlite.settling import LISTED, seqs_of, stale_among

_CONTENTION_LASTS = 0.1

_NEXT_DUE = f"""
    SELECT (SELECT 0 FROM messages WHERE queue = :queue AND state = {READY}),
           (SELECT min(rank) FROM messages WHERE queue = :queue AND state = {DELAYED}),
           (SELECT min(rank) FROM messages WHERE queue = :queue AND state = {LEASED}),
           (SELECT expires_at FROM messages INDEXED BY by_expiry
            WHERE queue = :queue AND expires_at IS NOT NULL AND state != {LEASED}
            ORDER BY expires_at)
"""
_NEXT_READY = f"""
    SELECT seq, body, headers, key, lapses, expires_at FROM messages
    WHERE queue = ? AND state = {READY} ORDER BY rank, seq LIMIT ?
"""
_LEASED_ROW = "SELECT body, key FROM messages WHERE seq = ? AND lease = ? AND queue = ?"


class SqliteConsumer(SqlConsumer):
    """A receipt is the row's `seq` and the lease that its reservation wrote there."""

    def __init__(
        self,
        database: Database,
        idle: IdleConsumers,
        queue: str,
        lease: float,
        keep_finished: float,
    ) -> None:
        super().__init__(queue)
        self._database = database
        self._idle = idle
        self._lease = lease
        self._keep_finished = keep_finished
        self._heartbeat = Heartbeat(queue, lease)
        self._linger_until = 0.0
        self._due_share = DueShare()

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        database, deadline = self._database, time.monotonic() + wait
        if (linger := self._linger_until - time.monotonic()) > 0 and wait:
            time.sleep(min(linger, wait))
            if linger > wait:
                return []
        while True:
            writes = database.writes
            due_in = min(database.run(self._next_due) - time.time(), self._heartbeat.due_in())
            if due_in <= 0:
                reserved = database.write(partial(self._claim, limit))
                if reserved is None:
                    continue
                # While writers compete, a commit for every few messages would hold up publishing.
                now = time.monotonic()
                if len(reserved) < limit and now - database.contended_at < _CONTENTION_LASTS:
                    self._linger_until = now + POLL
                if reserved:
                    return reserved
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return []
            self._idle.wait(self._queue, self._heartbeat, writes, min(remaining, due_in))

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        def extend(connection: Connection) -> list[Delivery]:
            self._heartbeat.write(connection)
            lost = stale_among(connection, held)
            kept = seqs_of(delivery for delivery in held if delivery not in lost)
            until = time.time() + self._lease
            connection.execute(f"UPDATE messages SET rank = ? WHERE {LISTED}", (until, kept))
            return [delivery for delivery in held if delivery in lost]

        return self._database.write(extend)

    def ack_and_send(self, delivery: Delivery, messages: Sequence[Outgoing]) -> Duplicates:
        def commit(connection: Connection) -> Duplicates:
            ack = [Settlement(Action.ACK, delivery)]
            if settling.apply(self._queue, ack, self._keep_finished, connection):
                raise self._lost()
            return insert(messages, connection)

        return self._database.write(commit)

    def close(self) -> None:
        if self._heartbeat.is_written:
            with contextlib.suppress(BabelQueueError):
                self._database.run(self._heartbeat.remove, writes=True, patience=0.5)

    def _apply(self, alike: Sequence[Settlement]) -> Mapping[Delivery, BabelQueueError]:
        self._due_share.note_settlements(alike)
        apply = partial(settling.apply, self._queue, alike, self._keep_finished)
        return dict.fromkeys(self._database.write(apply), self._lost())

    def _leased(self, row: int, lease: int) -> Delivery | None:
        arguments = row, lease, self._queue
        found = self._database.run(lambda db: db.execute(_LEASED_ROW, arguments).fetchone())
        return Delivery(found[0], (row, lease), key=found[1]) if found else None

    def _next_due(self, connection: Connection) -> float:
        times = connection.execute(_NEXT_DUE, {"queue": self._queue}).fetchone()
        return min((due for due in times if due is not None), default=math.inf)

    def _claim(self, limit: int, connection: Connection) -> list[Delivery] | None:
        """Lease up to `limit` messages. None if there are more to expire first."""
        now, lease = time.time(), self._heartbeat.next_lease()
        if self._heartbeat.due_in() <= 0:
            self._heartbeat.write(connection)
        max_due = self._due_share.allowance(connection, self._queue, limit)
        timers.make_ready(connection, self._queue, now, max_due)
        if expired := timers.expire(connection, self._queue, now):
            if expired == timers.STEP:
                return None
            max_due = self._due_share.allowance(connection, self._queue, limit)
            timers.make_ready(connection, self._queue, now, max_due)
        with contextlib.closing(connection.execute(_NEXT_READY, (self._queue, limit))) as rows:
            reserved = [
                Delivery(body, (seq, lease), decode_headers(headers), key, lapses, expires_at=until)
                for seq, body, headers, key, lapses, until in take_batch(rows, _body_size)
            ]
        connection.execute(
            f"UPDATE messages SET state = {LEASED}, rank = ?, lease = ? WHERE {LISTED}",
            (now + self._lease, lease, seqs_of(reserved)),
        )
        note_reservation(connection, reserved)
        self._due_share.note_claim(len(reserved))
        return reserved


def _body_size(row: Any) -> int:
    return len(row[1])
