"""What operators ask of a Redis queue."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import redis

from babelqueue.backends.redis.connections import Argument, Connection, ConnectionPool, failure
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery
from babelqueue.core.validation import check_queue_name
from babelqueue.envelope.summary import summarize
from babelqueue.transports.admin import Admin, Counts, Scan
from babelqueue.transports.redis import frames
from babelqueue.transports.redis.durability import risks_of
from babelqueue.transports.redis.layouts import Keys
from babelqueue.transports.redis.scan import RedisScan
from babelqueue.transports.redis.scripts import BATCH_MESSAGES
from babelqueue.transports.redis.settings import Settings

_OVERDUE_AFTER = 10.0
"""Seconds. Our idle workers move a due message within one second, and Laravel's within three."""


class RedisAdmin(Admin):
    ages_from_creation = True

    def __init__(self, settings: Settings, pool: ConnectionPool) -> None:
        self._settings = settings
        self._scripts = settings.layout.scripts
        self._pool = pool

    def count(self, queue: str) -> Counts:
        with self._connection_for("count", queue) as (connection, keys):
            now = self._settings.now(connection, keys.ready)
            counts = connection.run(self._scripts.count, keys, now, now - _OVERDUE_AFTER)
        ready, delayed, in_flight, overdue, first, due_at, is_busy = counts
        since = [
            it for it in (_ready_since(first, is_busy), float(due_at or "inf")) if math.isfinite(it)
        ]
        age = max(now - min(since), 0) if since else None
        return Counts(ready, delayed, in_flight, oldest_age=age, overdue=overdue)

    def risks(self) -> list[str]:
        found: list[str] = []
        with closing(self._settings.connect()) as connection, suppress(redis.RedisError):
            for server in connection.primaries():
                with suppress(redis.RedisError):
                    found += risks_of(server)
        return list(dict.fromkeys(found))

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        self.move_due(queue)
        return RedisScan(queue, self._settings.layout, partial(self._scan_step, queue))

    def purge(self, queue: str) -> int:
        with self._connection_for("purge", queue) as (connection, keys):
            return int(connection.run(self._scripts.purge, keys))

    def move_due(self, queue: str, *, recover: bool = False) -> int:
        """Make the queue's due delayed messages ready, and return how many there were.

        With `recover`, also the messages whose leases have expired, as a worker would.
        """
        total, left = 0, 1
        limits = BATCH_MESSAGES, BATCH_BYTES, int(recover and self._settings.recovers_expired)
        with self._connection_for("move messages on", queue) as (connection, keys):
            arguments = self._settings.now(connection, keys.ready), *limits
            while left:
                moved, left = connection.run(self._scripts.migrate, keys, *arguments)
                total += moved
        return total

    def now(self, queue: str) -> float:
        with self._connection_for("browse", queue) as (connection, keys):
            return self._settings.now(connection, keys.ready)

    def browse(self, queue: str, *arguments: Argument) -> Any:
        """Take a step of browse.lua."""
        with self._connection_for("browse", queue) as (connection, keys):
            return connection.run(self._scripts.browse, keys, *arguments)

    def _scan_step(self, queue: str, *arguments: Argument) -> Any:
        with self._connection_for("scan", queue) as (connection, keys):
            return connection.run(self._scripts.scan, keys, *arguments)

    @contextmanager
    def _connection_for(self, doing: str, queue: str) -> Iterator[tuple[Connection, Keys]]:
        keys = self._settings.layout.keys(check_queue_name(queue))
        connection = self._pool.borrow()
        try:
            yield connection, keys
        except redis.RedisError as error:
            raise failure(doing, queue, error) from None
        finally:
            self._pool.give_back(connection)


def _ready_since(first: list[bytes], is_busy: bool) -> float:
    """Redis keeps no time of arrival, so this goes by when the first messages were published.

    One that was retried, delayed or redriven was published long before it became ready. So first
    attempts are preferred, and while workers are busy the median keeps a few old ones out.
    """
    deliveries = [Delivery(value, None) for value in first]
    frames.unframe(deliveries)
    summaries = [summarize(delivery.body) for delivery in deliveries]
    dated = [(it.created_at, it.attempts) for it in summaries if it.created_at]
    times = [time for time, attempts in dated if not attempts] or [time for time, _ in dated]
    if not times:
        return math.inf
    # Not `statistics`, whose imports would add to every worker's memory.
    return (sorted(times)[(len(times) - 1) // 2] if is_busy else times[0]) / 1000
