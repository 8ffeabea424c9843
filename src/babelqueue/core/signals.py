"""SIGTERM and SIGINT stop a worker, and leave the children that its handlers fork alone."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

log = logging.getLogger("babelqueue.worker")

SIGNAL_CHECK = 0.5
"""A signal that lands just before the main thread blocks is not seen until that thread wakes."""
EXIT_GRACE = 2.0
"""Seconds past the deadline for releasing what is held, before a signalled process is ended."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_stops: dict[Callable[[], None], threading.Timer] = {}
_replaced: dict[int, Any] = {}
"""The signal handlers that ours stand in for."""
_forking = threading.local()


@contextmanager
def stop_on_signals(
    stop: Callable[[], None], timeout: float, wanted: bool = True
) -> Iterator[None]:
    """The first SIGTERM or SIGINT calls `stop`; the second exits at once."""
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    # A thread cannot be interrupted safely, so a handler that outlasts the deadline on this
    # one, where it keeps `run` from returning, ends with the process.
    _stops[stop] = last_resort = threading.Timer(timeout + EXIT_GRACE, exit_overdue)
    last_resort.daemon = True
    # Workers that are served on one loop share the signal handlers until the last has ended.
    if not _replaced:
        _replaced.update({number: signal.signal(number, _on_signal) for number in _STOP_SIGNALS})
    try:
        yield
    finally:
        last_resort.cancel()
        _stops.pop(stop, None)
        if not _stops:
            _restore_handlers()


def _on_signal(number: int, frame: FrameType | None) -> None:
    for stop, last_resort in list(_stops.items()):
        if last_resort.ident is not None:
            os._exit(128 + number)
        stop()
        last_resort.start()


def exit_overdue() -> None:
    log.error("exiting, because a handler is still running after its time is up")
    os._exit(1)


def _restore_handlers() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, handler or signal.SIG_DFL)


def _block_signals() -> None:
    """Python drops a signal that reaches a child before it has finished forking."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if _replaced else None


def _unblock_signals() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    """A child that a handler forks takes signals as it would outside a worker."""
    _stops.clear()
    _restore_handlers()
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_start_child
    )
