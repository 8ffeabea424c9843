"""What the passing of time does to messages. Each step is bounded, to keep the write lock short."""

from collections.abc import Iterable
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import BEHIND, DELAYED, EXPIRED, LEASED, READY

STEP = 2_000
PAST_ITS_TTL = f"expires_at <= :now AND state != {LEASED}"

_MAKE_READY = f"""
    UPDATE messages SET state = {READY}, rank = -priority, lease = NULL,
        lapses = lapses + (state = {LEASED}), due_at = nullif(rank, 0)
    WHERE seq IN (SELECT seq FROM messages WHERE queue = ? AND state IN ({DELAYED}, {LEASED})
                  AND rank <= ? LIMIT {STEP})
"""
_TO_EXPIRE = f"""
    SELECT seq, key FROM messages INDEXED BY by_expiry
    WHERE queue = :queue AND {PAST_ITS_TTL} LIMIT {STEP}
"""
_EXPIRE = f"""
    UPDATE messages SET state = {EXPIRED}, rank = expires_at, expires_at = NULL, key = NULL,
        dedupe_key = NULL
    WHERE seq = ?
"""
_UNBLOCK = f"""
    UPDATE messages SET state = {DELAYED}
    WHERE seq = (SELECT min(seq) FROM messages WHERE queue = ? AND key = ?) AND state = {BEHIND}
"""


def make_ready(connection: Connection, queue: str, now: float) -> int:
    """Due messages, and those whose leases have lapsed."""
    return connection.execute(_MAKE_READY, (queue, now)).rowcount


def expire(connection: Connection, queue: str, now: float) -> int:
    rows = connection.execute(_TO_EXPIRE, {"queue": queue, "now": now}).fetchall()
    if rows:
        connection.executemany(_EXPIRE, [(seq,) for seq, _ in rows])
        unblock(connection, queue, [key for _, key in rows])
    return len(rows)


def unblock(connection: Connection, queue: str, keys: Iterable[bytes | None]) -> None:
    """A message with each of these keys has left the line, so the next may go."""
    connection.executemany(_UNBLOCK, [(queue, key) for key in keys if key is not None])
