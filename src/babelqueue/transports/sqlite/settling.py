"""What each settlement does to its row."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import DELAYED, FINISHED, READY
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.transports.sql.columns import encode_headers, to_json
from babelqueue.transports.sqlite import timers
from babelqueue.transports.sqlite.redriving import SET_NAMES_ASIDE

LISTED = "seq IN (SELECT value FROM json_each(?))"

_STALE = """
    SELECT value FROM json_each(?) AS listed
    WHERE NOT EXISTS (SELECT 1 FROM messages WHERE seq = listed.value AND lease = ?)
"""
_WAIT = f"lease = NULL, state = iif(:due, {DELAYED}, {READY}), rank = iif(:due, :due, -priority)"
_REWRITE = "lapses = 0, headers = :headers, body = :body, last_error = coalesce(:error, last_error)"
_CHANGES = {
    Action.RELEASE: _WAIT,
    Action.RETRY: f"{_WAIT}, {_REWRITE}",
    # A dead letter never expires, and nothing that the dead-letter queue holds can refuse it.
    Action.DEAD_LETTER: f"""
        {_REWRITE}, queue = :queue, lease = NULL, state = {READY}, rank = 0, died_at = :now,
        due_at = :now, expires_at = NULL, {SET_NAMES_ASIDE}
    """,
}
_KEEP = f"""
    UPDATE messages SET state = {FINISHED}, rank = ?, lease = NULL, expires_at = NULL,
        died_at = NULL, key = NULL, dedupe_key = NULL
    WHERE {LISTED}
"""
_FORGET = f"""
    DELETE FROM messages WHERE seq IN (
        SELECT seq FROM messages WHERE queue = ? AND state = {FINISHED} AND rank <= ?
        LIMIT {timers.STEP})
"""


def apply(
    queue: str, batch: Sequence[Settlement], keep_finished: float, connection: Connection
) -> set[Delivery]:
    """Apply settlements that share an action, and return the deliveries that were stale."""
    action, now = batch[0].action, time.time()
    stale = stale_among(connection, [each.delivery for each in batch])
    ours = [each for each in batch if each.delivery not in stale] if stale else batch
    if action is Action.ACK:
        seqs = seqs_of(each.delivery for each in ours)
        if keep_finished:
            connection.execute(_KEEP, (now + keep_finished, seqs))
            connection.execute(_FORGET, (queue, now))
        else:
            connection.execute(f"DELETE FROM messages WHERE {LISTED}", (seqs,))
    elif action in _CHANGES:
        statement = f"UPDATE messages SET {_CHANGES[action]} WHERE seq = :seq"
        connection.executemany(statement, [_values(each, now) for each in ours])
    if action in (Action.ACK, Action.DEAD_LETTER):
        timers.unblock(connection, queue, [each.delivery.key for each in ours])
    return stale


def seqs_of(deliveries: Iterable[Delivery]) -> str:
    return to_json([delivery.receipt[0] for delivery in deliveries])


def stale_among(connection: Connection, deliveries: Sequence[Delivery]) -> set[Delivery]:
    by_lease: defaultdict[int, dict[int, Delivery]] = defaultdict(dict)
    for delivery in deliveries:
        seq, lease = delivery.receipt
        by_lease[lease][seq] = delivery
    return {
        by_seq[seq]
        for lease, by_seq in by_lease.items()
        for (seq,) in connection.execute(_STALE, (to_json(list(by_seq)), lease)).fetchall()
    }


def _values(settlement: Settlement, now: float) -> dict[str, object]:
    copy = settlement.copy
    delay = copy.delay if copy else settlement.delay
    values = {"seq": settlement.delivery.receipt[0], "now": now, "due": delay and now + delay}
    if copy:
        values |= {
            "queue": copy.queue,
            "headers": encode_headers(copy.headers),
            "body": copy.body,
            "error": settlement.error,
        }
    return values
