"""How consumers wait for messages. Many idle ones share one thread, which polls for them all."""

import threading
import time
from sqlite3 import Connection

from babelqueue.backends.sqlite.database import POLL, Database
from babelqueue.backends.sqlite.schema import DELAYED, LEASED, READY
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.sqlite.heartbeat import Heartbeat

MAX_POLLING_CONSUMERS = 8
"""Up to this many poll for themselves, which is quicker but wakes each of them on every write."""
_MAX_CPU_SHARE = 0.05
_HEARTBEATS_EVERY = 1.0

# It seeks from one queue's name to the next, so that empty queues cost nothing.
_QUEUES_WITH_WORK = f"""
    WITH RECURSIVE names(name) AS (
        SELECT min(queue) FROM messages
        UNION ALL
        SELECT (SELECT min(queue) FROM messages WHERE queue > name) FROM names WHERE name NOT NULL)
    SELECT name FROM names
    WHERE EXISTS (SELECT 1 FROM messages WHERE queue = name AND state = {READY})
       OR EXISTS (SELECT 1 FROM messages
                  WHERE queue = name AND state IN ({DELAYED}, {LEASED}) AND rank <= ?)
"""


class IdleConsumers:
    _is_watching: bool

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reset()
        reset_after_fork(self._reset)

    def wait(self, queue: str, heartbeat: Heartbeat, writes: int, timeout: float) -> None:
        """Until `queue` may have work that it lacked when the database's `writes` was read."""
        with self._lock:
            polls_itself = self._polling < MAX_POLLING_CONSUMERS and not self._is_watching
            if polls_itself:
                self._polling += 1
            else:
                woken = threading.Event()
                self._sleeping.setdefault(queue, {})[heartbeat] = woken
                if not self._is_watching:
                    threading.Thread(
                        target=self._watch, name="babelqueue-poll", daemon=True
                    ).start()
                    self._is_watching = True
        try:
            if polls_itself:
                self._database.wait_for_write(writes, timeout)
            else:
                woken.wait(timeout)
        finally:
            with self._lock:
                if polls_itself:
                    self._polling -= 1
                else:
                    del self._sleeping[queue][heartbeat]
                    if not self._sleeping[queue]:
                        del self._sleeping[queue]

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._polling = 0
        self._sleeping: dict[str, dict[Heartbeat, threading.Event]] = {}
        self._is_watching = False
        self._heartbeats_at = 0.0

    def _watch(self) -> None:
        while True:
            started = time.thread_time()
            # Under the lock, so that no consumer leaves while its heartbeat is being written.
            with self._lock:
                if not self._sleeping:
                    self._is_watching = False
                    return
                try:
                    self._write_heartbeats()
                    queues = self._database.run(_queues_with_work)
                except BabelQueueError:
                    queues = list(self._sleeping)  # Each consumer meets the error and reports it.
                for queue in queues:
                    for woken in self._sleeping.get(queue, {}).values():
                        woken.set()
            time.sleep(min(max(POLL, (time.thread_time() - started) / _MAX_CPU_SHARE), 0.2))

    def _write_heartbeats(self) -> None:
        """A little early and in one commit, so that the consumers need not wake for one each."""
        if time.monotonic() < self._heartbeats_at:
            return
        self._heartbeats_at = time.monotonic() + _HEARTBEATS_EVERY
        heartbeats = [each for consumers in self._sleeping.values() for each in consumers]
        if due := [each for each in heartbeats if each.due_in() < 2 * _HEARTBEATS_EVERY]:
            self._database.write(lambda connection: _write_all(due, connection))


def _queues_with_work(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute(_QUEUES_WITH_WORK, (time.time(),))]


def _write_all(heartbeats: list[Heartbeat], connection: Connection) -> None:
    for heartbeat in heartbeats:
        heartbeat.write(connection)
