"""Relays an outbox from a thread of each running worker."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from babelqueue.core.middleware import CatchUp, Middleware
from babelqueue.outbox.databases import store_opener
from babelqueue.outbox.dbapi import DbApiStore
from babelqueue.outbox.relay import App, OutboxRelay
from babelqueue.outbox.sending import describe

log = logging.getLogger("babelqueue.outbox")

CATCH_UP_TIMEOUT = 5.0
RETRY_INTERVAL = 1.0
STOP_TIMEOUT = 1.0
"""A send that takes longer is abandoned. Its rows are free again when their lease expires."""


class RelayThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="babelqueue-relay", daemon=True)
        self.caught_up = threading.Event()
        """Set once it has tried the rows that were waiting when it started."""
        self.stopping = threading.Event()

    def stop(self) -> None:
        self.stopping.set()


@contextmanager
def running_relays(threads: Sequence[RelayThread], catch_up_timeout: float) -> Iterator[CatchUp]:
    deadline = time.monotonic() + catch_up_timeout

    def catch_up() -> None:
        for thread in threads:
            thread.caught_up.wait(max(0, deadline - time.monotonic()))

    try:
        for thread in threads:
            thread.start()
        yield catch_up
    finally:
        for thread in threads:
            thread.stop()
        for thread in filter(RelayThread.is_alive, threads):
            thread.join(STOP_TIMEOUT)


class RelayInWorker(Middleware):
    def __init__(self, app: App, url: str) -> None:
        self._app = app
        self._open_store = store_opener(url)

    def running(self) -> AbstractContextManager[CatchUp]:
        return running_relays([_DbApiRelay(self._app, self._open_store())], CATCH_UP_TIMEOUT)


class _DbApiRelay(RelayThread):
    def __init__(self, app: App, store: DbApiStore) -> None:
        super().__init__()
        self._store = store
        self._relay = OutboxRelay(app, store)

    def stop(self) -> None:
        super().stop()
        self._relay.stop()

    def run(self) -> None:
        reported = ""
        with closing(self._store):
            while not self.stopping.is_set():
                try:
                    self._store.create_table(upgrade=False)
                    self._relay.run_once()
                    self.caught_up.set()
                    self._relay.run(handle_signals=False)
                except Exception as error:
                    if reported != (reported := describe(error)):
                        log.error("cannot relay the outbox, and will retry: %s", reported)
                    self.caught_up.set()
                    self.stopping.wait(RETRY_INTERVAL)
