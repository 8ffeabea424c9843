"""Tells middleware of settlements, on threads of its own, so that a slow hook delays no lease."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from babelqueue.core.messages import Action, Settlement
from babelqueue.core.middleware import Chain
from babelqueue.worker.gates import Gate
from babelqueue.worker.prefetch import Pace

if TYPE_CHECKING:
    from babelqueue.core.threads import ThreadPool

log = logging.getLogger("babelqueue.worker")

_QUIET_SECONDS = 1.0
"""After this long without an event, the pace of the hooks no longer limits the worker."""


class EventThreads(Gate):
    """As many threads as handlers. The worker takes no more messages than these keep up with."""

    def __init__(self, middleware: Chain, concurrency: int, clock: Callable[[], float]) -> None:
        self.pending = 0
        self._middleware = middleware
        self._concurrency = concurrency
        self._clock = clock
        self._pace = Pace(concurrency, clock)
        self._pace.progress_at = -math.inf
        self._changed = threading.Condition()

    def allowance(self, load: int) -> float:
        if not self.pending and self._clock() - self._pace.progress_at > _QUIET_SECONDS:
            return math.inf
        return 2 * (self._concurrency + self._pace.ahead()) - self.pending - load

    def post(self, queue: str, settlements: Sequence[Settlement]) -> None:
        if not (actions := self._middleware.actions):
            return
        # A release with no error is of a message that was only prefetched.
        events = [
            each
            for each in settlements
            if each.action in actions and (each.error or each.action is not Action.RELEASE)
        ]
        with self._changed:
            self.pending += len(events)
        share = max(self._pace.ahead() // (4 * self._concurrency), 1)
        for start in range(0, len(events), share):
            self._threads.start(partial(self._announce, queue, events[start : start + share]))

    def wait(self, timeout: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self.pending, timeout):
                log.warning("the hooks of %d messages did not finish in time", self.pending)

    @cached_property
    def _threads(self) -> "ThreadPool":
        from babelqueue.core.threads import ThreadPool

        return ThreadPool("babelqueue-events", self._concurrency)

    def _announce(self, queue: str, settlements: Sequence[Settlement]) -> None:
        started = self._clock()
        try:
            self._middleware.announce(queue, settlements)
        finally:
            each = (self._clock() - started) / len(settlements)
            with self._changed:
                self._pace.record(self._clock() - each)
                self.pending -= len(settlements)
                self._changed.notify_all()
