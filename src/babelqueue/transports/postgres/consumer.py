"""Leases rows, and settles them only while the lease is still this consumer's."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from babelqueue.backends.postgres.arrays import integers
from babelqueue.backends.postgres.connection import Connection, Row
from babelqueue.backends.postgres.database import Database, OutageError
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Action, Delivery, Duplicates, Outgoing, Settlement
from babelqueue.exceptions import BabelQueueError, BusyError, TransportError
from babelqueue.transports.postgres.bookmarks import Bookmarks
from babelqueue.transports.postgres.columns import MICROSECONDS, microseconds
from babelqueue.transports.postgres.inserting import Inserter
from babelqueue.transports.postgres.settling import Settler
from babelqueue.transports.postgres.watcher import Subscription, Watcher
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.sql.consumer import SqlConsumer

_BRIEF_WAIT = 0.001
"""A `reserve` that waits no longer than this always asks the server."""
_MAX_LIMIT = 100_000

_CLAIM = "SELECT * FROM {schema}.claim($1, $2, $3, $4, $5, $6, $7, $8)"
_LEASE = "queue = $1 AND state = {LEASED} AND rank = $2"
_UNDO_CLAIM = f"""
    UPDATE {{schema}}.messages SET state = {{READY}}, rank = -priority, leased_until = NULL
    WHERE ctid = ANY(ARRAY(SELECT ctid FROM {{schema}}.messages WHERE {_LEASE}
                           FOR UPDATE SKIP LOCKED))
"""
_BODIES = f"SELECT turn, body FROM {{schema}}.messages WHERE {_LEASE}"
_LEASED_ROW = f"SELECT body, key FROM {{schema}}.messages WHERE {_LEASE} AND turn = $3"


class PostgresConsumer(SqlConsumer):
    """A receipt is the row's `turn`, its lease, and whether it has a key or an own id."""

    def __init__(
        self, database: Database, watcher: Watcher, inserter: Inserter, queue: str
    ) -> None:
        super().__init__(queue)
        self._database = database
        self._watcher = watcher
        self._inserter = inserter
        self._settler = Settler(database, queue)
        self._subscription = Subscription(queue)
        self._bookmarks = Bookmarks()
        self._claim_statement = database.schema.sql(_CLAIM)
        self._claim_at = 0.0
        """When a claim is next worth making, unless the watcher wakes us sooner."""
        self._unanswered_lease: int | None = None
        self._most_that_fit = _MAX_LIMIT
        self._has_reserved = False

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        deadline, subscription = time.monotonic() + wait, self._subscription
        self._watcher.subscribe(subscription, will_wait=wait > 0)
        self._has_reserved = True
        must_ask = wait <= _BRIEF_WAIT
        while True:
            if must_ask or subscription.woken.is_set() or time.monotonic() >= self._claim_at:
                must_ask = False
                if reserved := self._claim_thoroughly(limit, is_last_chance=not wait):
                    return reserved
            now = time.monotonic()
            if now >= deadline:
                return []
            subscription.woken.wait(min(deadline, self._claim_at) - now)

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        if self._has_reserved:
            self._watcher.subscribe(self._subscription, will_wait=True)
        return self._settler.renew(held) if held else []

    def ack_and_send(self, delivery: Delivery, messages: Sequence[Outgoing]) -> Duplicates:
        def commit(connection: Connection) -> Duplicates:
            for error in self._errors([Settlement(Action.ACK, delivery)], connection).values():
                raise error
            return self._inserter.insert(messages, connection.query)

        duplicates = self._database.transaction(commit)
        self._claim_at = 0.0
        self._watcher.wake({message.queue for message in messages})
        return duplicates

    def close(self) -> None:
        with suppress(BabelQueueError):
            self._watcher.unsubscribe(self._subscription)

    def _apply(self, alike: Sequence[Settlement]) -> Mapping[Delivery, BabelQueueError]:
        self._claim_at = 0.0
        if alike[0].action in (Action.RELEASE, Action.RETRY):
            turns = [s.delivery.receipt[0] for s in alike if not (s.copy or s).delay]
            if turns:
                self._bookmarks.note_return(min(turns))
        return self._errors(alike, self._database)

    def _errors(
        self, alike: Sequence[Settlement], on: Database | Connection
    ) -> dict[Delivery, BabelQueueError]:
        stale, locked = self._settler.apply(alike, on.query)
        if not (stale or locked):
            return {}
        busy = BusyError(f"an open transaction is replacing a message of {self._queue!r}")
        return dict.fromkeys(stale, self._lost()) | dict.fromkeys(locked, busy)

    def _is_outage(self, error: BabelQueueError) -> bool:
        return isinstance(error, BusyError | OutageError)

    def _leased(self, row: int, lease: int) -> Delivery | None:
        rows = self._database.query(self._database.schema.sql(_LEASED_ROW), self._queue, lease, row)
        return Delivery(rows[0][0], (row, lease, True), key=rows[0][1]) if rows else None

    def _claim_thoroughly(self, limit: int, is_last_chance: bool) -> list[Delivery]:
        """Claim, and sweep too if that found nothing and a sweep is affordable or needed."""
        bookmarks, subscription = self._bookmarks, self._subscription
        subscription.woken.clear()
        is_sweep = time.monotonic() >= bookmarks.sweep_at
        while True:
            reserved, has_more_upkeep = self._claim(limit, is_sweep)
            subscription.is_idle = not (reserved or bookmarks.is_sweep_slow)
            if reserved:
                self._claim_at = 0.0
                return reserved
            if bookmarks.is_sweep_slow:
                # The watcher's poll has no bookmarks, so it would be as slow as a sweep.
                self._claim_at = min(self._claim_at, time.monotonic() + self._watcher.interval)
            if has_more_upkeep:
                is_sweep = False
            elif is_sweep:
                return []
            elif is_last_chance or bookmarks.is_sweep_cheap:
                is_sweep = True
            else:
                self._claim_at = min(self._claim_at, bookmarks.sweep_at)
                return []

    def _claim(self, limit: int, is_sweep: bool) -> tuple[list[Delivery], bool]:
        """The deliveries, and whether another claim would get further with the upkeep."""
        database, bookmarks = self._database, self._bookmarks
        self._claim_at = 0.0
        if self._unanswered_lease is not None:
            # The claim may have committed, and its messages need not wait for the lease to expire.
            database.query(database.schema.sql(_UNDO_CLAIM), self._queue, self._unanswered_lease)
            self._unanswered_lease = None
        lease, since = self._subscription.next_lease(), 0 if is_sweep else bookmarks.since
        ranks = [] if is_sweep else sorted(bookmarks.floors)
        try:
            ((now, cost, resume_at, freed, is_full, next_due, *columns),) = database.query(
                self._claim_statement,
                *(self._queue, lease, microseconds(database.options.lease)),
                *(min(limit, self._most_that_fit), BATCH_BYTES, since),
                *(integers(ranks), integers([bookmarks.floors[rank] for rank in ranks])),
            )
            bodies = self._bodies(lease, *columns[1:3])
        except TransportError:
            self._unanswered_lease = lease
            raise
        if is_sweep:
            bookmarks.note_sweep(cost / MICROSECONDS)
        bookmarks.note_upkeep(now, resume_at)
        reserved, last_turns = _deliveries(lease, now, columns, bodies)
        bookmarks.note_claim(last_turns, is_full, freed)
        if reserved:
            # A claim locks all of its limit before it counts bytes, which hides them from others.
            size = sum([len(delivery.body) for delivery in reserved]) // len(reserved) + 1
            self._most_that_fit = min(BATCH_BYTES // size + 1, _MAX_LIMIT)
        if resume_at is not None:
            due_in = _BRIEF_WAIT
        else:
            due_in = math.inf if next_due is None else (next_due - now) / MICROSECONDS
        self._claim_at = time.monotonic() + due_in
        return reserved, is_full

    def _bodies(
        self, lease: int, turns: list[int] | None, small_bodies: list[bytes] | None
    ) -> Iterable[Row]:
        """Each turn with its body. A message that was deleted since the claim may be missing."""
        if not turns or small_bodies:
            return zip(turns or (), small_bodies or (), strict=True)
        return self._database.query(self._database.schema.sql(_BODIES), self._queue, lease)


def _deliveries(
    lease: int, now: int, columns: list[Any], bodies: Iterable[Row]
) -> tuple[list[Delivery], dict[int, int]]:
    """A claim's messages in order, and the last turn that it took of each rank."""
    priorities, turns, _, special_turns, *specials = columns
    if not turns:
        return [], {}
    by_turn = {turn: Delivery(body, (turn, lease, False)) for turn, body in bodies}
    if special_turns:
        epoch = time.time() - now / MICROSECONDS  # This machine's clock may differ.
        for turn, headers, key, lapses, expiry, is_named in zip(
            special_turns, *specials, strict=True
        ):
            if not (delivery := by_turn.get(turn)):
                continue
            delivery.receipt = turn, lease, is_named or key is not None
            delivery.headers, delivery.key = decode_headers(headers), key
            delivery.lapses = lapses or 0
            delivery.expires_at = expiry and epoch + expiry / MICROSECONDS
    if min(priorities) == max(priorities):
        turns.sort()
        return [by_turn[turn] for turn in turns if turn in by_turn], {-priorities[0]: turns[-1]}
    places = sorted([(-priority, turn) for priority, turn in zip(priorities, turns, strict=True)])
    return [by_turn[turn] for _, turn in places if turn in by_turn], dict(places)
