"""The Redis transport: its options, and publishing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import redis

from babelqueue.backends import Backend
from babelqueue.backends.redis import urls
from babelqueue.backends.redis.connections import (
    Argument,
    Connection,
    ConnectionPool,
    DirectConnection,
    failure,
)
from babelqueue.backends.redis.pools import BoundedPool
from babelqueue.core.batching import batches
from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import Action, Outgoing
from babelqueue.core.urls import UrlOptions, flag
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import ConfigurationError, PublishError, UnsupportedError
from babelqueue.transports.base import StartedSend, Transport
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.redis import cluster, options
from babelqueue.transports.redis.admin import RedisAdmin
from babelqueue.transports.redis.browser import RedisBrowser
from babelqueue.transports.redis.consumer import RedisConsumer
from babelqueue.transports.redis.discovery import QueueFinder
from babelqueue.transports.redis.layouts import LaravelLayout, Layout, ListLayout, Place
from babelqueue.transports.redis.scripts import BATCH_MESSAGES, token_prefix
from babelqueue.transports.redis.settings import Settings
from babelqueue.transports.redis.started_push import StartedPush
from babelqueue.transports.redis.watchers import Watchers

_MAX_MIGRATED = 20 * BATCH_MESSAGES
"""One `reserve` makes at most this many due messages ready, so that it cannot delay renewals."""


class RedisTransport(Transport):
    """Queues in Redis 6.2 or newer. Options in the URL win over arguments.

    `client` supplies the address and credentials in place of the URL, and `clock` the time in
    place of Redis's.
    """

    admin: RedisAdmin

    def __init__(
        self,
        url: str,
        *,
        client: redis.Redis | None = None,
        laravel_compat: bool = False,
        key_prefix: str = "queues:",
        retry_after: int | None = 90,
        migration_batch_size: int = -1,
        clock: Callable[[], float] | None = None,
    ) -> None:
        super().__init__()
        query = UrlOptions(url)
        laravel = query.take("laravel", flag, laravel_compat)
        prefix = urls.check_prefix(query.take("prefix", str, key_prefix))
        if not laravel and prefix not in ("queues:", ""):
            raise ConfigurationError("only the Laravel layout has a key prefix; add laravel=1")
        lease = options.check_retry_after(
            query.take("retry_after", options.lease_seconds, retry_after)
        )
        limit = options.check_migration_batch_size(migration_batch_size)
        if client is not None:
            query.refuse_the_rest("laravel, prefix and retry_after when a client is given")
        self._on_cluster = client is None and urls.topology(query.base) == "cluster"
        self._layout = _layout(laravel, prefix, self._on_cluster)
        connect = urls.connect_to(query) if client is None else urls.connect_like(client)
        self._settings = Settings(
            connect=connect,
            shared=BoundedPool(connect),
            layout=self._layout,
            clock=clock,
            lease=lease or math.inf,
            recovers_expired=lease is not None or not laravel,
            migration_limit=_MAX_MIGRATED if limit == -1 else limit,
        )
        self._pool = ConnectionPool(connect)
        self.backend = Backend("redis", (self._pool, self._on_cluster))
        self._watchers = Watchers(self._settings)
        self.admin = RedisAdmin(self._settings, self._pool)
        self.browser = RedisBrowser(self.admin, self._layout, QueueFinder(self._pool, self._layout))
        self.traits = Traits(
            name=self._layout.name,
            system="redis",
            # Deadlines are rounded down, which can take a second off the lease.
            renew_every=None if lease is None else max((lease - 1) / 3, 0.1),
            headers=self._layout.headers,
            features=frozenset({Feature.BROWSING}),
            unrecorded_poison=Action.DEAD_LETTER,
        )

    def check(self, message: Outgoing) -> None:
        super().check(message)
        if self._on_cluster:
            cluster.tagged(message.queue)
        if message.headers:
            try:
                message.body.decode()
            except UnicodeDecodeError:
                raise UnsupportedError("on Redis, a body with headers must be UTF-8") from None

    def send(self, messages: Sequence[Outgoing]) -> None:
        connection = self._pool.borrow()
        try:
            if len(messages) == 1:
                self._send_one(connection, messages[0])
            else:
                self._send_many(connection, messages)
        finally:
            self._pool.give_back(connection)

    def start_send(self, message: Outgoing) -> StartedSend | None:
        connection = self._pool.borrow()
        try:
            # A delay needs Redis's clock, and a cluster or Sentinel may need a look-up.
            if (
                isinstance(connection, DirectConnection)
                and not message.delay
                and connection.send_without_waiting(self._push_command(message))
            ):
                return StartedPush(self._pool, connection, message.queue)
        except redis.RedisError as error:
            raise PublishError(str(failure("publish to", message.queue, error)), [0]) from None
        self._pool.give_back(connection)
        return None

    def open(self, queue: str) -> Consumer:
        return RedisConsumer(self._settings, self._watchers, check_queue_name(queue))

    def disconnect(self) -> None:
        self._pool.close()
        self._settings.shared.close()

    def _push_command(self, message: Outgoing) -> tuple[Argument, ...]:
        keys, value = self._layout.ready_keys(message.queue), self._layout.value(message)
        if len(keys) == 1:
            return "RPUSH", *keys, value
        return "EVALSHA", self._layout.scripts.push.sha, len(keys), *keys, value

    def _send_one(self, connection: Connection, message: Outgoing) -> None:
        place: Place = "delayed" if message.delay else "tail"
        try:
            self._write(
                connection, message.queue, place, [self._layout.value(message)], [message.delay]
            )
        except redis.RedisError as error:
            raise PublishError(str(failure("publish to", message.queue, error)), [0]) from None

    def _send_many(self, connection: Connection, messages: Sequence[Outgoing]) -> None:
        routes: defaultdict[tuple[str, Place], list[int]] = defaultdict(list)
        for position, message in enumerate(messages):
            routes[message.queue, "delayed" if message.delay else "tail"].append(position)
        confirmed: list[int] = []
        problem = None
        for (queue, place), positions in routes.items():
            values = (self._layout.value(messages[i]) for i in positions)
            unsent = iter(positions)
            try:
                for batch in batches(values, len, BATCH_MESSAGES):
                    sent = list(islice(unsent, len(batch)))
                    self._write(connection, queue, place, batch, (messages[i].delay for i in sent))
                    confirmed += sent
            except redis.RedisError as error:
                problem = failure("publish to", queue, error)
                if not isinstance(error, redis.ResponseError):
                    break  # Each further queue would wait for its own timeout.
        if problem:
            raise PublishError(str(problem), sorted({*range(len(messages))} - {*confirmed}))

    def _write(
        self,
        connection: Connection,
        queue: str,
        place: Place,
        values: list[bytes],
        delays: Iterable[float],
    ) -> None:
        layout = self._layout
        if place == "delayed":
            delays = list(delays)
            keys = layout.delayed_keys(queue, min(delays))
            now = self._settings.now(connection, keys[0])
            scores = [layout.due_at(now, delay) for delay in delays]
            connection.run(
                layout.scripts.send, keys, place, token_prefix(), len(values), *values, *scores
            )
        elif len(keys := layout.ready_keys(queue)) == 1:
            connection.call("RPUSH", *keys, *values)
        else:
            connection.run(layout.scripts.push, keys, *values)


def _layout(laravel: bool, prefix: str, on_cluster: bool) -> Layout:
    if on_cluster:
        return cluster.ClusterLaravelLayout(prefix) if laravel else cluster.ClusterListLayout()
    return LaravelLayout(prefix) if laravel else ListLayout()
