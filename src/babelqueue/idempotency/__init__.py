"""Runs a handler once for each message, however often the message is delivered."""

from babelqueue.idempotency.guard import wrap
from babelqueue.idempotency.memory import InMemoryStore
from babelqueue.idempotency.shared import PostgresStore, RedisStore, SqliteStore
from babelqueue.idempotency.store import IdempotencyStore

__all__ = [
    "IdempotencyStore",
    "InMemoryStore",
    "PostgresStore",
    "RedisStore",
    "SqliteStore",
    "wrap",
]
