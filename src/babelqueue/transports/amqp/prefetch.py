"""Chooses prefetch counts, so that a worker's busy queues together hold no more than one would."""

import math
import time
from collections.abc import Sized

PREFETCH_BYTES = 4 * 2**20
MAX_PREFETCH = 2_000
SHARED_PREFETCH = 800
"""For several queues together, unless the worker's concurrency needs more.

It is below the worker's bound of 1,000, since a new subscription's count does not include the
messages that earlier ones brought.
"""
_BUSY_SECONDS = 1.0
"""A queue has a share for this long after it last gave a message."""


class PrefetchShares:
    """One for a transport. Threads may see each other's updates late, which is harmless."""

    def __init__(self) -> None:
        self._busy: dict[str, tuple[Sized, float]] = {}
        """For each queue, the deliveries that the worker holds, and when it last took one."""

    def note_busy(self, queue: str, held: Sized) -> None:
        self._busy[queue] = held, time.monotonic()

    def forget(self, queue: str) -> None:
        self._busy.pop(queue, None)

    def others(self, queue: str) -> list[int]:
        """How many messages the worker holds from each other busy queue."""
        since = time.monotonic() - _BUSY_SECONDS
        busy = self._busy.copy().items()
        return [len(held) for name, (held, at) in busy if at > since and name != queue]


def prefetch_count(held: int, more: int, others: list[int]) -> int:
    if not others:
        return min(held + more, MAX_PREFETCH)
    # The worker offers the same room, `more`, to each queue in turn.
    all_held = sum(others) + held
    total = min(all_held + 2 * more, max(SHARED_PREFETCH, all_held + more / 2))
    return min(held + more, math.ceil(total / (len(others) + 1)), MAX_PREFETCH)
