"""Turns settlements into calls of the functions `ack` and `settle`."""

import time
from collections.abc import Sequence

from babelqueue.backends.postgres.arrays import bytea_array, integers
from babelqueue.backends.postgres.database import Database
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.envelope.text import well_formed
from babelqueue.transports.postgres.columns import header_bytes, microseconds
from babelqueue.transports.postgres.inserting import Query

_PAUSES_FOR_LOCKS = (0.001, 0.004, 0.02, 0.1)
"""Another worker's claim can lock a leased row until it commits, in passing."""


class Settler:
    def __init__(self, database: Database, queue: str) -> None:
        self._database = database
        self._queue = queue
        self._ack = database.schema.sql("SELECT * FROM {schema}.ack($1, $2, $3, $4, $5)")
        self._settle = database.schema.sql(
            "SELECT * FROM {schema}.settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
        )

    def apply(
        self, alike: Sequence[Settlement], query: Query
    ) -> tuple[list[Delivery], list[Delivery]]:
        """The deliveries that were stale, and those that another transaction has locked."""
        action, keep = alike[0].action, self._database.options.keep_finished
        if action is not Action.ACK:
            return self._until_unlocked(action.value, 0, alike, query)
        receipts = [settlement.delivery.receipt for settlement in alike]
        if keep or True in [receipt[2] for receipt in receipts]:
            return self._until_unlocked("keep" if keep else "ack", keep, alike, query)
        ((turns, leases),) = query(self._ack, self._queue, len(receipts), *_runs(receipts))
        if turns is None:
            return [], []
        acked = set(zip(turns, leases, strict=True))
        # The quick way also misses a row that a renewal from elsewhere has just rewritten.
        missed = [each for each in alike if each.delivery.receipt[:2] not in acked]
        return self._until_unlocked("ack", 0, missed, query) if missed else ([], [])

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        """Returns the stale ones. No other worker can reclaim a row while it is locked."""
        batch = [Settlement(Action.LEAVE, delivery) for delivery in held]
        database = self._database
        return self._until_unlocked("renew", database.options.lease, batch, database.query)[0]

    def _until_unlocked(
        self, action: str, duration: float, batch: Sequence[Settlement], query: Query
    ) -> tuple[list[Delivery], list[Delivery]]:
        stale = []
        for pause in (*_PAUSES_FOR_LOCKS, 0):
            receipts = [settlement.delivery.receipt for settlement in batch]
            ((stale_at, locked_at),) = query(
                self._settle,
                *(self._queue, action, microseconds(duration)),
                integers([receipt[1] for receipt in receipts]),
                integers([receipt[0] for receipt in receipts]),
                *_changes(batch),
            )
            stale += [batch[at - 1].delivery for at in stale_at or ()]
            if not (batch := [batch[at - 1] for at in locked_at or ()]):
                break
            time.sleep(pause)
        return stale, [settlement.delivery for settlement in batch]


def _runs(receipts: list[tuple[int, int, bool]]) -> list[str]:
    """Each run of consecutive turns in one lease, as three arrays: lease, first and last."""
    leases: list[int] = []
    firsts: list[int] = []
    lasts: list[int] = []
    last = run_lease = -1
    for turn, lease, _ in sorted(receipts):
        if turn != last + 1 or lease != run_lease:
            leases.append(run_lease := lease)
            firsts.append(turn)
            lasts.append(last)
        last = turn
    return [integers(leases), integers(firsts), integers([*lasts[1:], last])]


def _changes(batch: Sequence[Settlement]) -> list[object]:
    """The delays, queues, bodies, headers and errors, as far as the action has them."""
    if batch[0].action is Action.RELEASE:
        return [integers([microseconds(each.delay) for each in batch]), None, None, None, None]
    if not (copies := [each.copy for each in batch if each.copy]):
        return [None] * 5
    return [
        integers([microseconds(copy.delay) for copy in copies]),
        [str.__str__(copy.queue) for copy in copies],
        bytea_array([copy.body for copy in copies]),
        [header_bytes(copy.headers) for copy in copies],
        [None if each.error is None else well_formed(each.error).encode() for each in batch],
    ]
