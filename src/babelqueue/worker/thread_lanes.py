"""Lanes for plain handlers: the calling thread if there is one lane, or else daemon threads."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from babelqueue.transports.messages import Action, Settlement
from babelqueue.worker.shutdown import SIGNAL_CHECK
from babelqueue.worker.tray import Tray
from babelqueue.worker.watchdog import LaneRetired
from babelqueue.worker.window import Window

if TYPE_CHECKING:
    from babelqueue.worker.bridges import BackgroundLoop


class ThreadLanes:
    def __init__(
        self, concurrency: int, window: Window, on_error: Callable[[BaseException], None]
    ) -> None:
        self._concurrency = concurrency
        self._window = window
        self._on_error = on_error
        self._tickets: SimpleQueue[Tray | None] = SimpleQueue()
        self._closed = threading.Event()
        self._loop: BackgroundLoop | None = None
        self._loop_lock = threading.Lock()

    def offer(self, tray: Tray, count: int) -> None:
        for _ in range(count):
            self._tickets.put(tray)

    def run(self) -> None:
        """Returns after `close`."""
        try:
            if self._concurrency == 1:
                self._work_here()
                return
            for number in range(self._concurrency):
                name = f"babelqueue-lane-{number}"
                threading.Thread(target=self._work_or_report, name=name, daemon=True).start()
            while not self._closed.wait(SIGNAL_CHECK):
                pass
        finally:
            if self._loop:
                self._loop.close()

    def close(self) -> None:
        self._closed.set()
        for _ in range(self._concurrency):
            self._tickets.put(None)

    def _work_here(self) -> None:
        while True:
            with suppress(Empty):
                return self._work(partial(self._tickets.get, True, SIGNAL_CHECK))

    def _work_or_report(self) -> None:
        try:
            self._work(self._tickets.get)
        except BaseException as error:
            self._on_error(error)

    def _work(self, next_ticket: Callable[[], Tray | None]) -> None:
        record, wait_for = self._window.record, self._wait_for
        for tray in iter(next_ticket, None):
            delivery = tray.take()
            while delivery is not None:
                started = monotonic()
                try:
                    settlement = copy_context().run(tray.dispatcher.run, delivery, wait_for)
                except LaneRetired:
                    return
                except KeyboardInterrupt:
                    raise  # The run ends now, and gives this back with the rest, in order.
                except BaseException:
                    tray.finish(Settlement(Action.RELEASE, delivery))
                    raise
                record(started)
                delivery = tray.finish(settlement)

    def _wait_for(self, awaitable: Awaitable[Any]) -> None:
        """For a plain function, such as a decorator's wrapper, that returned an awaitable."""
        from babelqueue.worker.bridges import BackgroundLoop  # asyncio is slow to import

        with self._loop_lock:
            self._loop = self._loop or BackgroundLoop()
        self._loop.wait_for(awaitable)
