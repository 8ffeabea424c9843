"""One thread for all of a transport's consumers: it wakes idle ones and writes their heartbeats.

It listens on a connection of its own, and polls too, so that nothing depends on a notification.
Behind a pooler it only polls, since LISTEN would stay with a connection that others then use.
"""

import threading
import time
from collections.abc import Iterable
from weakref import WeakSet

import psycopg

from babelqueue.backends.postgres.arrays import integers
from babelqueue.backends.postgres.connection import Connection
from babelqueue.backends.postgres.database import Database
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.postgres.columns import MICROSECONDS, microseconds
from babelqueue.transports.postgres.notifications import BURST, BURST_LASTS, BURST_POLL
from babelqueue.transports.sql.holder import Holder, heartbeat_interval, process_name

POLL_BESIDE_LISTEN = 0.5
POLL_WITHOUT_LISTEN = 0.01
_POLL_SHARE = 0.03
"""Polls are spaced out so that they take no more than this share of the time."""
_RECONNECT_AFTER = 0.5
_CLOSING_TIMEOUT = 1.0

# A heartbeat that a crash of the server loses is soon written again, so none waits for the disk.
_UNSYNCED = "set_config('synchronous_commit', 'off', true) IS NOT NULL"
_REGISTER = f"""
    INSERT INTO {{schema}}.workers
    SELECT $1, $2, $3, now, now, now + $4 FROM (SELECT {{now}} AS now) clock WHERE {_UNSYNCED}
    ON CONFLICT DO NOTHING
"""
_HEARTBEAT = f"""
    UPDATE {{schema}}.workers SET seen_at = {{now}}, stale_at = {{now}} + $2
    WHERE id = ANY($1) AND {_UNSYNCED} RETURNING id
"""
_UNREGISTER = f"DELETE FROM {{schema}}.workers WHERE id = $1 AND {_UNSYNCED}"


class Subscription(Holder):
    def __init__(self, queue: str) -> None:
        super().__init__(queue)
        self.woken = threading.Event()
        self.is_idle = False
        """Whether it has found nothing, and waits for the watcher to poll its queue."""
        self.is_registered = False
        self.registered_at = 0.0


class Watcher:
    _thread: threading.Thread | None
    _subscriptions: dict[str, WeakSet[Subscription]]

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sql = database.schema.sql
        self.interval = database.options.poll_interval or POLL_BESIDE_LISTEN
        self._reset()
        reset_after_fork(self._reset)

    def subscribe(self, subscription: Subscription, *, will_wait: bool) -> None:
        """Cheap to repeat. The thread starts when a consumer waits or needs a heartbeat."""
        lease = self._database.options.lease
        if not subscription.is_registered:
            holder = subscription.id, subscription.queue, process_name()
            self._database.query(self._sql(_REGISTER), *holder, microseconds(lease))
            with self._lock:
                self._subscriptions.setdefault(subscription.queue, WeakSet()).add(subscription)
            subscription.is_registered, subscription.registered_at = True, time.monotonic()
        if self._thread:
            return
        if will_wait or time.monotonic() - subscription.registered_at >= heartbeat_interval(lease):
            with self._lock:
                if not self._thread:
                    self._thread = threading.Thread(
                        target=self._watch, name="babelqueue-listen", daemon=True
                    )
                    self._thread.start()

    def unsubscribe(self, subscription: Subscription) -> None:
        with self._lock:
            subscribed = self._subscriptions.get(subscription.queue)
            if subscribed is None or subscription not in subscribed:
                return
            subscribed.discard(subscription)
            if not subscribed:
                del self._subscriptions[subscription.queue]
        subscription.is_registered = False
        # In an outage, each of many consumers would wait to connect. `maintain` removes the rows.
        if self._database.is_reachable:
            self._database.query(self._sql(_UNREGISTER), subscription.id, timeout=_CLOSING_TIMEOUT)

    def wake(self, queues: Iterable[str]) -> None:
        if not self._subscriptions:
            return
        with self._lock:
            for queue in queues:
                for subscription in self._subscriptions.get(queue, ()):
                    subscription.woken.set()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._subscriptions = {}
        self._thread = None

    def _current(self) -> list[Subscription]:
        """The subscriptions. If there are none, the thread must end."""
        with self._lock:
            current = [each for subscribed in self._subscriptions.values() for each in subscribed]
            if not current and self._thread is threading.current_thread():
                self._thread = None
            return current if self._thread is threading.current_thread() else []

    def _watch(self) -> None:
        while self._current():
            try:
                connection = self._database.connect()
                try:
                    self._watch_on(connection)
                finally:
                    connection.close()
            except (BabelQueueError, psycopg.Error):
                # Each consumer meets the error and reports it, or else polls for itself.
                self.wake([each.queue for each in self._current()])
                time.sleep(_RECONNECT_AFTER)

    def _watch_on(self, connection: Connection) -> None:
        options = self._database.options
        if not connection.is_pooled:
            connection.run_script(self._sql("LISTEN {schema}"))
        self.interval = options.poll_interval or (
            POLL_WITHOUT_LISTEN if connection.is_pooled else POLL_BESIDE_LISTEN
        )
        poll_at = heartbeat_at = bursts_at = 0.0
        bursts: dict[str, float] = {}
        while True:
            if (now := time.monotonic()) >= min(poll_at, heartbeat_at):
                if not (current := self._current()):
                    return
                if now >= heartbeat_at:
                    heartbeat_at = now + heartbeat_interval(options.lease)
                    self._write_heartbeats(connection, current)
                if now >= poll_at:
                    cost = self._poll(connection, current)
                    poll_at = time.monotonic() + max(self.interval, cost / _POLL_SHARE)
                del current  # Or a consumer that was dropped unclosed would never be collected.
            if bursts and now >= bursts_at:
                self.wake(bursts)
                bursts = {queue: until for queue, until in bursts.items() if until > now}
                bursts_at = now + BURST_POLL
            until = min(poll_at, heartbeat_at, bursts_at if bursts else poll_at)
            payloads = connection.notifications(max(until - time.monotonic(), 0))
            self.wake([payload[1:] for payload in payloads])
            for payload in payloads:
                if payload.startswith(BURST) and payload[1:] in self._subscriptions:
                    bursts[payload[1:]] = time.monotonic() + BURST_LASTS

    def _poll(self, connection: Connection, subscriptions: list[Subscription]) -> float:
        """Returns the seconds that it took the server."""
        if not (queues := list({each.queue for each in subscriptions if each.is_idle})):
            return 0
        ((found, cost),) = connection.query(
            self._sql("SELECT * FROM {schema}.queues_with_work($1)"), queues
        )
        self.wake(found)
        return float(cost / MICROSECONDS)

    def _write_heartbeats(self, connection: Connection, subscriptions: list[Subscription]) -> None:
        ids = integers([each.id for each in subscriptions])
        lease = microseconds(self._database.options.lease)
        written = {id for (id,) in connection.query(self._sql(_HEARTBEAT), ids, lease)}
        for each in subscriptions:
            if each.id not in written:  # `maintain` took it for dead.
                each.is_registered = False
