"""Who holds a lease."""

import itertools
import os
import socket

HOLDER_SHIFT = 24
"""A lease is its holder's id, shifted this far, plus a count of that holder's reservations."""
_MAX_HEARTBEAT_INTERVAL = 10.0


class Holder:
    """One consumer, as the `workers` table knows it."""

    def __init__(self, queue: str) -> None:
        self.id = int.from_bytes(os.urandom(5)) >> 1
        self.queue = queue
        self._reservations = itertools.count()

    def next_lease(self) -> int:
        return self.id << HOLDER_SHIFT | next(self._reservations) % (1 << HOLDER_SHIFT)


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def heartbeat_interval(lease: float) -> float:
    return min(lease / 3, _MAX_HEARTBEAT_INTERVAL)
