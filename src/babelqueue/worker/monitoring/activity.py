"""Counts what a worker does, in memory. This runs for every message, so it does very little."""

import time
from collections.abc import Sequence

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.context import Call, Skip
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.envelope.text import well_formed
from babelqueue.worker.monitoring.records import OTHER_URNS, Totals

MAX_URNS = 200
"""Counted apart at one time, on one queue. Producers choose URNs, so there could be any number."""
MAX_URN_LENGTH = 200
WAIT_SAMPLES = 8
"""The wait is measured for about this many of each reserved batch."""

_SURELY_FITS = 100
_GIVEN_BACK = Action.RELEASE, Action.LEAVE


class Slot:
    """What one thread or task of an executor is running."""

    __slots__ = ("call", "started")

    def __init__(self) -> None:
        self.call: Call | None = None
        self.started = 0.0
        """By the monotonic clock."""


class _Counters:
    """The fields of `Totals`. Python writes to plain slots faster than to a struct."""

    __slots__ = Totals.__struct_fields__

    def __init__(self) -> None:
        self.handled = self.failed = self.waits = 0
        self.run_seconds = self.wait_seconds = 0.0

    def take(self) -> Totals:
        """Subtracts what it read, so that a run which ends meanwhile is kept for the next time."""
        taken = Totals(*[getattr(self, name) for name in self.__slots__])
        self.handled -= taken.handled
        self.failed -= taken.failed
        self.run_seconds -= taken.run_seconds
        self.waits -= taken.waits
        self.wait_seconds -= taken.wait_seconds
        return taken


class QueueCounts:
    """One queue's. It needs no lock, since the GIL is not given up within a `+=` of numbers."""

    def __init__(self, empty_is_exact: bool) -> None:
        """`empty_is_exact` is whether a reserve that gets nothing proves that nothing is ready."""
        self.drained_at: float | None = None
        """By the monotonic clock, when a reserve last left nothing ready."""
        self._by_urn: dict[str, _Counters] = {}
        self._other = _Counters()
        self._empty_is_exact = empty_is_exact
        self._empty_at = 0.0

    def reserved(self, deliveries: Sequence[Delivery], limit: int) -> None:
        if self._empty_is_exact and _is_all_there_was(deliveries, limit):
            self.drained_at = time.monotonic()
        if deliveries:
            stride = len(deliveries) // WAIT_SAMPLES or 1
            sample = self._empty_at, stride
            for delivery in deliveries[::stride]:
                delivery.wait_sample = sample
        elif self._empty_is_exact:
            self._empty_at = time.time()

    def ran(self, call: Call, outcome: Settlement, seconds: float) -> None:
        try:
            counters = self._by_urn[call.envelope.job]
        except KeyError:
            counters = self._counters_for(call.envelope.job)
        if outcome.cause is None:
            counters.handled += 1
        elif _is_failure(outcome):
            counters.failed += 1
        else:
            return
        counters.run_seconds += seconds
        if call.delivery.wait_sample:
            _add_wait(counters, call, seconds, *call.delivery.wait_sample)

    def ended_elsewhere(self, outcome: Settlement) -> None:
        """For a message that no handler could be given, or whose handler is stuck."""
        if _is_failure(outcome):
            self._counters_for(outcome.summary().urn).failed += 1

    def take(self) -> dict[str, Totals]:
        """What has been counted since the last call, by URN."""
        taken: dict[str, Totals] = {}
        for urn, counters in [*self._by_urn.copy().items(), (OTHER_URNS, self._other)]:
            if (totals := counters.take()).runs or totals.run_seconds or totals.waits:
                taken.setdefault(well_formed(urn), Totals()).add(totals)
            elif len(self._by_urn) > MAX_URNS // 2:
                self._by_urn.pop(urn, None)
        return taken

    def _counters_for(self, urn: str) -> _Counters:
        if len(self._by_urn) < MAX_URNS and 0 < len(urn) <= MAX_URN_LENGTH:
            return self._by_urn.setdefault(urn, _Counters())
        return self._by_urn.get(urn, self._other)


def _is_all_there_was(deliveries: Sequence[Delivery], limit: int) -> bool:
    """A batch can also be short because it has reached a transport's own limits."""
    if len(deliveries) >= min(limit, _SURELY_FITS):
        return False
    return sum([len(each.body) for each in deliveries]) < BATCH_BYTES // 2


def _is_failure(outcome: Settlement) -> bool:
    is_dropped = outcome.is_expired or isinstance(outcome.cause, Skip)
    return not (is_dropped or outcome.action in _GIVEN_BACK)


def _add_wait(counters: _Counters, call: Call, ran: float, empty_at: float, weight: int) -> None:
    created_at = call.envelope.meta.get("created_at")
    if created_at and not call.envelope.attempts:
        # A delay must not count as a wait, so count from when the queue was last seen empty.
        ready_at = max(created_at / 1000, empty_at)
        counters.waits += weight
        counters.wait_seconds += weight * max(time.time() - ran - ready_at, 0)
