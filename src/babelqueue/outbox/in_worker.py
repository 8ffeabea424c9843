"""Relays an outbox from a thread of each running worker."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from babelqueue.core.middleware import Middleware
from babelqueue.outbox.databases import store_opener
from babelqueue.outbox.dbapi import DbApiStore
from babelqueue.outbox.relay import App, OutboxRelay
from babelqueue.outbox.sending import describe

log = logging.getLogger("babelqueue.outbox")

CATCH_UP_TIMEOUT = 5.0
RETRY_INTERVAL = 1.0
STOP_TIMEOUT = 1.0
"""A send that takes longer is abandoned. Its rows are free again when their lease expires."""


class RelayInWorker(Middleware):
    def __init__(self, app: App, url: str) -> None:
        self._app = app
        self._open_store = store_opener(url)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The first batch goes before the worker starts, so that a burst run handles it too."""
        thread = _RelayThread(self._app, self._open_store())
        thread.start()
        try:
            # `serve` shares its event loop with other code, which must not wait.
            if not ((asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop()):
                thread.has_tried.wait(CATCH_UP_TIMEOUT)
            yield
        finally:
            thread.stop()
            thread.join(STOP_TIMEOUT)


class _RelayThread(threading.Thread):
    def __init__(self, app: App, store: DbApiStore) -> None:
        super().__init__(name="babelqueue-relay", daemon=True)
        self.has_tried = threading.Event()
        self._store = store
        self._relay = OutboxRelay(app, store)
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()
        self._relay.stop()

    def run(self) -> None:
        reported = ""
        with closing(self._store):
            while not self._stopping.is_set():
                try:
                    self._store.create_table(upgrade=False)
                    self._relay.run_once()
                    self.has_tried.set()
                    self._relay.run(handle_signals=False)
                except Exception as error:
                    if reported != (reported := describe(error)):
                        log.error("cannot relay the outbox, and will retry: %s", reported)
                    self.has_tried.set()
                    self._stopping.wait(RETRY_INTERVAL)
