"""Adds messages to the table, as their enqueue options say."""

import time
from collections.abc import Sequence
from functools import cache
from sqlite3 import Connection

from babelqueue.backends.sqlite.schema import BEHIND, DELAYED, READY
from babelqueue.core.messages import NO_DUPLICATES, Duplicates, EnqueueOptions, Outgoing
from babelqueue.envelope.summary import summarize
from babelqueue.transports.sql.columns import encode_headers
from babelqueue.transports.sql.refusals import duplicate_id, queue_full
from babelqueue.transports.sqlite import timers

_NO_OPTIONS = EnqueueOptions()
# The blank lease is as long as all that a claim adds to the row. SQLite changes a row of the same
# size in place; otherwise it would write the whole body again.
_PLAIN_ROW = f"(?1, ?, {READY}, 0, x'{'00' * 17}', ?)"
_INSERT_PLAIN = "INSERT INTO messages (enqueued_at, queue, state, rank, lease, body) VALUES "
_ROWS_A_STATEMENT = 40
_SMALL_BODY = 4096
"""Larger ones go one by one, since every cached statement keeps a copy of its last values."""
_INSERT = """
    INSERT INTO messages (queue, state, rank, priority, enqueued_at, expires_at, own_id,
                          dedupe_key, key, headers, body)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_PENDING = f"state <= {BEHIND}"
# Created by the first publish with a limit, so that other files do not pay for the counting.
_TRIGGERS = {
    "insert": ("INSERT ON messages", "count = count + 1 WHERE queue = NEW.queue"),
    "delete": (
        f"DELETE ON messages WHEN OLD.{_PENDING}",
        "count = count - 1 WHERE queue = OLD.queue",
    ),
    "update": (
        f"UPDATE OF queue, state ON messages WHEN NEW.queue != OLD.queue OR NEW.state > {BEHIND}",
        f"""count = count + (queue = NEW.queue AND NEW.{_PENDING})
                          - (queue = OLD.queue AND OLD.{_PENDING})
            WHERE queue IN (OLD.queue, NEW.queue)""",
    ),
}


def insert(messages: Sequence[Outgoing], connection: Connection) -> Duplicates:
    """Needs a transaction, unless it is one message with neither a key nor options."""
    now = time.time()
    if not any(m.delay or m.headers or m.options or m.key is not None for m in messages):
        _insert_plain(connection, messages, now)
        return NO_DUPLICATES
    limits = {m.queue: m.options.max_pending for m in messages if m.options}
    duplicates, grown = {}, set()
    for position, message in enumerate(messages):
        if message.options and (earlier := _earlier_id(connection, message, message.options)):
            duplicates[position] = earlier
        else:
            _insert_one(connection, message, now)
            grown.add(message.queue)
    for queue in grown:
        while (limit := limits.get(queue)) and _pending(connection, queue) > limit:
            if not timers.expire(connection, queue, now):
                raise queue_full(queue, limit)
    return duplicates


def duplicate_of(connection: Connection, queue: str, dedupe_key: str) -> str | None:
    """The id of the waiting or running message with that key."""
    row = connection.execute(
        "SELECT body FROM messages WHERE queue = :queue AND dedupe_key = :key"
        f" AND ({timers.PAST_ITS_TTL}) IS NOT TRUE",
        {"queue": queue, "key": dedupe_key, "now": time.time()},
    ).fetchone()
    return row and summarize(row[0]).id


def _earlier_id(connection: Connection, message: Outgoing, options: EnqueueOptions) -> str | None:
    """The id of the message that this one duplicates, if there is one."""
    queue, own_id, earlier = message.queue, options.own_id, None
    same_id = "FROM messages WHERE queue = ? AND own_id = ?"
    conflicts = own_id and connection.execute(f"SELECT 1 {same_id}", (queue, own_id)).fetchone()
    if conflicts and options.on_conflict == "ignore":
        return own_id
    if conflicts and options.on_conflict == "raise":
        raise duplicate_id(queue, own_id)
    if options.dedupe_key is not None:
        connection.execute(
            "UPDATE messages INDEXED BY by_dedupe_key SET dedupe_key = NULL"
            f" WHERE queue = :queue AND dedupe_key = :key AND {timers.PAST_ITS_TTL}",
            {"queue": queue, "key": options.dedupe_key, "now": time.time()},
        )
        earlier = duplicate_of(connection, queue, options.dedupe_key)
    if conflicts and earlier in (None, own_id):
        gone = connection.execute(f"DELETE {same_id} RETURNING key", (queue, own_id)).fetchall()
        timers.unblock(connection, queue, [key for (key,) in gone])
        return None
    return earlier


def _insert_plain(connection: Connection, messages: Sequence[Outgoing], now: float) -> None:
    """Many rows a statement, binding only what they have: a third of `executemany`'s cost."""
    step = 1 if any(len(m.body) > _SMALL_BODY for m in messages) else _ROWS_A_STATEMENT
    for start in range(0, len(messages), step):
        rows = messages[start : start + step]
        values: list[object] = [now]
        for message in rows:
            values += message.queue, message.body
        connection.execute(_insert_plain_rows(len(rows)), values)


@cache
def _insert_plain_rows(count: int) -> str:
    return _INSERT_PLAIN + ",".join([_PLAIN_ROW] * count)


def _insert_one(connection: Connection, message: Outgoing, now: float) -> None:
    options, due = message.options or _NO_OPTIONS, now + message.delay if message.delay else 0
    state, rank = (DELAYED, due) if due else (READY, -options.priority)
    if message.key is not None:
        ahead = "SELECT 1 FROM messages WHERE queue = ? AND key = ? LIMIT 1"
        if connection.execute(ahead, (message.queue, message.key)).fetchone():
            state, rank = BEHIND, due
    connection.execute(
        _INSERT,
        (
            *(message.queue, state, rank, options.priority, now),
            options.ttl and now + options.ttl,
            *(options.own_id, options.dedupe_key, message.key),
            *(encode_headers(message.headers), message.body),
        ),
    )


def _pending(connection: Connection, queue: str) -> int:
    """Waiting and running messages. Kept by triggers, since counting grows with the queue."""
    query = "SELECT count FROM pending WHERE queue = ?"
    if row := connection.execute(query, (queue,)).fetchone():
        return int(row[0])
    for name, (event, change) in _TRIGGERS.items():
        connection.execute(
            f"CREATE TRIGGER IF NOT EXISTS count_{name} AFTER {event}"
            f" BEGIN UPDATE pending SET {change}; END"
        )
    connection.execute(
        "INSERT INTO pending SELECT :queue, count(*) FROM messages"
        f" WHERE queue = :queue AND {_PENDING}",
        {"queue": queue},
    )
    return _pending(connection, queue)
