"""Reads the status of tracked jobs while the faults go on, as an application would."""

import threading
import time
from collections import deque
from contextlib import suppress

from babelqueue.exceptions import TransportError
from chaos.jobs.ledger import JobLedger, Seen
from chaos.jobs.workload import Kind, task_of
from chaos.ledger import LedgerWriter

READS_A_ROUND = 40
WATCH_AFTER_END = 12.0
"""Longer than a freeze, after which a worker might still write."""


class Watcher(threading.Thread):
    def __init__(self, app, directory):
        super().__init__(daemon=True)
        self._app = app
        self._producers = JobLedger(directory, "producer*")
        self._ledger = LedgerWriter(directory, "watcher")
        self._states, self._ended_at = {}, {}
        self._stopping = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def stop(self):
        self._stopping.set()
        self.join()

    def run(self):
        unfinished, ended = deque(), deque()
        while not self._stopping.wait(0.05):
            self._producers.published.clear()
            self._producers.catch_up()
            new = [
                it.id for it in self._producers.published if task_of(it.number)[0] is Kind.TRACKED
            ]
            unfinished.extendleft(new)
            for ids in (unfinished, ended):
                for _ in range(min(len(ids), READS_A_ROUND // 2)):
                    message_id = ids.popleft()
                    with suppress(TransportError):
                        self.read(message_id)
                    if message_id not in self._ended_at:
                        unfinished.append(message_id)
                    elif time.time() - self._ended_at[message_id] < WATCH_AFTER_END:
                        ended.append(message_id)

    def read(self, message_id):
        status = self._app.job_handle(message_id).status()
        if self._states.get(message_id) != status.state:
            self._states[message_id] = status.state
            self._ledger.write(Seen(time.time(), message_id, status.state))
        if status.has_ended:
            self._ended_at.setdefault(message_id, time.time())
        else:
            self._ended_at.pop(message_id, None)  # A repeat has revived it.
        return status
