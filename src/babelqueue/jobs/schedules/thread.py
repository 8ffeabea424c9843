"""Runs a scheduler on a thread of its own, for as long as a worker runs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from babelqueue.core.backoff import ErrorBackoff
from babelqueue.core.middleware import CatchUp
from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.schedules.scheduler import LOOK_EVERY, Scheduler

log = logging.getLogger("babelqueue.schedules")

_CATCH_UP_TIMEOUT = 5.0
_STOP_TIMEOUT = 2.0
"""A send that takes longer is abandoned. Another worker repeats it when its claim runs out."""
_WARN_EVERY = 30.0


@contextmanager
def scheduling(scheduler: Scheduler, is_burst: bool) -> Iterator[CatchUp]:
    """A burst run publishes only what is due when it starts, so that it can come to an end."""
    stopping = threading.Event()
    thread = threading.Thread(
        target=_run, args=(scheduler, is_burst, stopping), name="babelqueue-schedules", daemon=True
    )
    thread.start()
    try:
        yield partial(thread.join, _CATCH_UP_TIMEOUT) if is_burst else None
    finally:
        stopping.set()
        thread.join(_STOP_TIMEOUT)


def _run(scheduler: Scheduler, is_burst: bool, stopping: threading.Event) -> None:
    backoff, quiet_until, began_at = ErrorBackoff(1.0), 0.0, 0
    while True:
        try:
            began_at = began_at or scheduler.now()
            scheduler.turn()
            if is_burst and scheduler.next_send() > began_at:
                return
            backoff.failures = 0
            wait = min(max(scheduler.next_turn() - scheduler.now(), 0), LOOK_EVERY) / 1000
        except Exception as error:
            if time.monotonic() >= quiet_until and not stopping.is_set():
                quiet_until = time.monotonic() + _WARN_EVERY
                is_expected = isinstance(error, BabelQueueError)
                log.warning(
                    "schedules must wait for the store: %s", error, exc_info=not is_expected
                )
            wait = backoff.next_wait()
        if stopping.wait(wait):
            return
