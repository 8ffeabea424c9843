"""Chooses prefetch counts, so that a worker's busy queues together hold no more than one would."""

import math
import time
from collections.abc import Callable, Sized
from typing import NamedTuple

PREFETCH_BYTES = 4 * 2**20
MAX_PREFETCH = 2_000
_SHARED_PREFETCH = 800
"""For several queues together, unless the worker's concurrency needs more."""
_MAX_CLAIMED = 900
"""The most that may be unacknowledged over all queues. The worker's own bound is 1,000."""
_BUSY_SECONDS = 1.0
"""A queue has a share for this long after its last message, and while it prefetches several."""


class OtherQueues(NamedTuple):
    """The totals of a worker's other busy queues."""

    queues: int
    held: int
    claimed: int
    """The most that their subscriptions can have unacknowledged."""

    def prefetch_count(self, held: int, more: int) -> int:
        """For a queue of which the worker holds `held` messages, and wants `more`."""
        if not self.queues:
            return min(held + more, MAX_PREFETCH)
        # The worker offers the same room to each queue in turn, so it counts only once.
        all_held = self.held + held
        total = min(all_held + 2 * more, max(_SHARED_PREFETCH, all_held + more / 2))
        return min(held + more, math.ceil(total / (self.queues + 1)), MAX_PREFETCH)

    def room(self, held: int) -> float:
        """The most that one more queue may claim."""
        # A worker that holds this many and asks for more has the concurrency to run them.
        is_running_them = self.held + held > _SHARED_PREFETCH * 3 / 4
        return math.inf if is_running_them or not self.queues else _MAX_CLAIMED - self.claimed


class PrefetchShares:
    """One for a transport. Threads may see each other's updates late, which is harmless."""

    def __init__(self) -> None:
        self._busy: dict[str, tuple[Sized, Callable[[], int], float]] = {}

    def note_busy(self, queue: str, held: Sized, claim: Callable[[], int]) -> None:
        self._busy[queue] = held, claim, time.monotonic() + _BUSY_SECONDS

    def forget(self, queue: str) -> None:
        self._busy.pop(queue, None)

    def others(self, queue: str) -> OtherQueues:
        now, queues, held, claimed = time.monotonic(), 0, 0, 0
        for name, (its_held, its_claim, until) in self._busy.copy().items():
            if name != queue and ((claim := its_claim()) > 1 or until > now):
                queues, held, claimed = queues + 1, held + len(its_held), claimed + claim
        return OtherQueues(queues, held, claimed)
