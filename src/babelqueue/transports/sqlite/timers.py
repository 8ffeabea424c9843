"""Ends delays, leases and times to live, in bounded steps that keep the write lock short."""

from collections.abc import Iterable
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import BEHIND, DELAYED, EXPIRED, LEASED, READY

STEP = 2_000
PAST_ITS_TTL = f"expires_at <= :now AND state != {LEASED}"

_MAKE_READY = f"""
    UPDATE messages SET state = {READY}, rank = -priority, lease = NULL,
        lapses = lapses + (state = {LEASED}), due_at = nullif(rank, 0)
    WHERE seq IN (
        SELECT * FROM (SELECT seq FROM messages WHERE queue = ?1 AND state = {DELAYED}
                       AND rank <= ?2 ORDER BY rank LIMIT ?3)
        UNION ALL
        SELECT * FROM (SELECT seq FROM messages WHERE queue = ?1 AND state = {LEASED}
                       AND rank <= ?2 LIMIT {STEP}))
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


def make_ready(connection: Connection, queue: str, now: float, max_delayed: int = STEP) -> int:
    """Make ready the messages whose delay has ended or whose lease has expired."""
    return connection.execute(_MAKE_READY, (queue, now, max_delayed)).rowcount


def expire(connection: Connection, queue: str, now: float) -> int:
    rows = connection.execute(_TO_EXPIRE, {"queue": queue, "now": now}).fetchall()
    if rows:
        connection.executemany(_EXPIRE, [(seq,) for seq, _ in rows])
        unblock(connection, queue, [key for _, key in rows])
    return len(rows)


def unblock(connection: Connection, queue: str, keys: Iterable[bytes | None]) -> None:
    """Let the next message with each of these keys go, now that the one before it has ended."""
    connection.executemany(_UNBLOCK, [(queue, key) for key in keys if key is not None])
