"""Tells the state store every few seconds that a worker is alive, and what it has done.

It has a thread of its own, so a store that is slow or away never holds up a message.
"""

import heapq
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from babelqueue import __version__
from babelqueue.core.memory import peak_bytes
from babelqueue.envelope.text import bounded, well_formed
from babelqueue.state.base import Delete, Group, Put, StateStore, StoreRefusedError
from babelqueue.worker.monitoring import records
from babelqueue.worker.monitoring.activity import MAX_URN_LENGTH, QueueCounts, Slot
from babelqueue.worker.monitoring.history import HistoryWriter
from babelqueue.worker.monitoring.records import QueueRecord, RunningJob, WorkerRecord

log = logging.getLogger("babelqueue.worker")

MAX_RUNNING = 20
"""How many of its running jobs a worker names. They are those that have run longest."""
LAST_BEAT_TIMEOUT = 1.0
"""How long a worker that is stopping waits for the store."""
_RENEW_QUEUES_EVERY = 300.0
_RETRY_REFUSED_AFTER = 60.0


class Heartbeat:
    def __init__(
        self,
        dead_letter_queues: Mapping[str, str],
        counts: Mapping[str, QueueCounts],
        concurrency: int,
        is_finite: bool,
        upkeep: Callable[[], None],
    ) -> None:
        """Both mappings are by queue. `upkeep` is called after each beat but the last."""
        self._upkeep = upkeep
        self.slots: set[Slot] = set()
        """The executor keeps one here for each of its threads or tasks."""
        self._dead_letter_queues = dead_letter_queues
        self._counts = counts
        self._concurrency = concurrency
        self._is_finite = is_finite
        self._key = records.worker_key(os.urandom(8).hex())
        self._history = HistoryWriter()
        self._started = self._queues_due = self._refused_until = time.monotonic()
        self._offset = time.time() - time.monotonic()
        """The store's clock, less the monotonic one."""
        self._has_warned = self._was_refused = False
        self._stopping = threading.Event()

    @contextmanager
    def beating(self, store: StateStore) -> Iterator[None]:
        name = "babelqueue-heartbeat"
        thread = threading.Thread(target=self._run, args=[store], name=name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join(LAST_BEAT_TIMEOUT)

    def _run(self, store: StateStore) -> None:
        self._beat(store, is_last=False)
        while not self._stopping.wait(records.BEAT_EVERY):
            self._beat(store, is_last=False)
        self._beat(store, is_last=True)

    def _beat(self, store: StateStore, is_last: bool) -> None:
        now = time.monotonic() + self._offset
        for queue, counts in self._counts.items():
            self._history.add(queue, counts.take(), now)
        self._history.forget_expired(now)
        if time.monotonic() < self._refused_until:
            return
        try:
            self._write(store, is_last)
            if not is_last:
                self._upkeep()
        except StoreRefusedError as error:
            # A Redis user that is restricted to its queues is a supported way to run.
            self._refused_until = time.monotonic() + _RETRY_REFUSED_AFTER
            if not self._was_refused:
                log.info("this worker cannot be listed or paused: %s", error)
            self._was_refused = True
        except Exception as error:  # The store may be a user's own, which could raise anything.
            if not (self._has_warned or self._stopping.is_set()):
                log.warning("cannot write this worker's heartbeat; its jobs carry on: %s", error)
            self._has_warned = True
        else:
            self._has_warned = False

    def _write(self, store: StateStore, is_last: bool) -> None:
        now = store.now()
        self._offset = now - time.monotonic()
        worker = self._record(now)
        own = Put(self._key, records.WORKERS.encode(worker), records.KEEP_WORKER)
        groups: list[Group] = [[Delete(self._key) if is_last else own]]
        if renews_queues := is_last or time.monotonic() >= self._queues_due:
            for queue, dead_letter_queue in self._dead_letter_queues.items():
                drained_at = worker.drained_at.get(queue, 0.0)
                value = records.QUEUES.encode(
                    QueueRecord(dead_letter_queue, now, not self._is_finite, drained_at)
                )
                groups.append([Put(records.queue_key(queue), value, records.KEEP_QUEUE)])
        self._history.write(store, now, groups)
        if renews_queues:
            self._queues_due = time.monotonic() + _RENEW_QUEUES_EVERY

    def _record(self, now: float) -> WorkerRecord:
        busy = [(call, slot.started) for slot in self.slots.copy() if (call := slot.call)]
        running = [
            RunningJob(
                call.session.queue,
                bounded(call.envelope.job, MAX_URN_LENGTH),
                bounded(call.envelope.meta.get("id") or "", MAX_URN_LENGTH),
                started + self._offset,
            )
            for call, started in heapq.nsmallest(MAX_RUNNING, busy, lambda each: each[1])
        ]
        return WorkerRecord(
            well_formed(socket.gethostname()),
            os.getpid(),
            __version__,
            list(self._counts),
            self._concurrency,
            peak_bytes(),
            self._started + self._offset,
            now,
            len(busy),
            running,
            {
                queue: counts.drained_at + self._offset
                for queue, counts in self._counts.items()
                if counts.drained_at is not None
            },
        )
