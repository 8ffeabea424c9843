"""When a worker ends: on request, on a signal, or on an error that no retry can cure."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

from babelqueue.worker.tray import Tray

log = logging.getLogger("babelqueue.worker")

SIGNAL_CHECK = 0.5
"""A signal that lands just before the main thread blocks is not seen until that thread wakes."""
EXIT_GRACE = 2.0
"""Seconds past the deadline for releasing what is held, before a signalled process is ended."""


class Shutdown:
    def __init__(self, trays: Sequence[Tray], timeout: float) -> None:
        self.requested = False
        self.error: BaseException | None = None
        self._trays = trays
        self._timeout = timeout
        self._deadline = math.inf

    def request(self, timeout: float | None = None) -> None:
        """Safe from any thread, and in a signal handler."""
        timeout = self._timeout if timeout is None else timeout
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        self.requested = True
        for tray in self._trays:
            tray.ring()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.request()

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def on_signals(self, wanted: bool) -> AbstractContextManager[None]:
        return stop_on_signals(self.request, self._timeout) if wanted else nullcontext()


@contextmanager
def stop_on_signals(stop: Callable[[], None], timeout: float) -> Iterator[None]:
    """The first SIGTERM or SIGINT calls `stop`; the second exits at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A thread cannot be interrupted safely, so a handler that outlasts the deadline on this
    # one, where it keeps `run` from returning, ends with the process.
    last_resort = threading.Timer(timeout + EXIT_GRACE, exit_overdue)
    last_resort.daemon = True

    def on_signal(number: int, frame: FrameType | None) -> None:
        if os.getpid() != worker_pid:  # a child that a handler forked
            restore()
            signal.raise_signal(number)
        elif last_resort.ident is None:
            stop()
            last_resort.start()
        else:
            os._exit(128 + number)

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    worker_pid = os.getpid()
    previous = {n: signal.signal(n, on_signal) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        last_resort.cancel()
        restore()


def exit_overdue() -> None:
    log.error("exiting, because a handler is still running after its time is up")
    os._exit(1)
