"""Waits for jobs to end. One thread reads the records for all of a process's waiters together."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from babelqueue.core.forks import reset_after_fork
from babelqueue.jobs.runs import ENDED
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, effective_state
from babelqueue.state.base import Key

log = logging.getLogger("babelqueue.jobs")

_READ_EVERY = 0.015
_AFTER_AN_ERROR = 0.2
_SLOW_READ = 2.0
_TIME_TO_REPORT = 5.0
"""After an outage, a live worker needs a moment to say that its job is still running."""

_Waiting = dict[Future[JobRecord | None], tuple[Key, bool]]


class Waiters:
    _is_reading: bool

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._start_afresh()
        reset_after_fork(self._start_afresh)

    @contextmanager
    def waiting_for(self, key: Key, to_end: bool = True) -> Iterator[Future[JobRecord | None]]:
        """The future gets the record once the job has ended, or without `to_end` at the next read.

        It outlasts an outage of the store.
        """
        ended: Future[JobRecord | None] = Future()
        ended.set_running_or_notify_cancel()  # So that only this class completes it.
        with self._lock:
            self._waiting[ended] = self._unread[ended] = key, to_end
            self._has_unread.set()
            if not self._is_reading:
                threading.Thread(target=self._run, name="babelqueue-results", daemon=True).start()
                self._is_reading = True
        try:
            yield ended
        finally:
            with self._lock:
                self._waiting.pop(ended, None)
                self._unread.pop(ended, None)

    def _start_afresh(self) -> None:
        self.error: Exception | None = None
        """Why the latest read failed, if it did."""
        self._lock = threading.Lock()
        self._waiting: _Waiting = {}
        self._unread: _Waiting = {}
        """New waiters, which are read for at once, since their jobs have often ended already."""
        self._has_unread = threading.Event()
        self._outage_at = -_TIME_TO_REPORT
        self._is_reading = False

    def _run(self) -> None:
        read_all_at = 0.0
        while True:
            self._has_unread.wait(max(read_all_at - time.monotonic(), 0))
            with self._lock:
                self._has_unread.clear()
                waiting, self._unread = self._unread, {}
                if is_time := time.monotonic() >= read_all_at:
                    self._is_reading = bool(waiting := self._waiting.copy())
                    if not waiting:
                        return
            if not waiting:
                continue
            try:
                self._read(waiting)
                self.error = None
            except Exception as error:
                if not self.error:
                    log.warning("results must wait for the state store: %s", error)
                self.error, self._outage_at = error, time.monotonic()
                time.sleep(_AFTER_AN_ERROR)
            if is_time:
                read_all_at = time.monotonic() + _READ_EVERY

    def has_ended(self, job: JobRecord) -> bool:
        if job.state == "running" and time.monotonic() - self._outage_at < _TIME_TO_REPORT:
            return False
        return effective_state(self._store, job)[0] in ENDED

    def _read(self, waiting: _Waiting) -> None:
        asked_at = time.monotonic()
        records = self._store.state.get([key for key, _ in waiting.values()])
        if time.monotonic() - asked_at > _SLOW_READ:
            self._outage_at = time.monotonic()
        for (ended, (_, to_end)), record in zip(waiting.items(), records, strict=True):
            job = RECORDS.decode(record)
            if not ended.done() and (not to_end or (job and self.has_ended(job))):
                ended.set_result(job)
