"""When a publisher notifies idle workers.

Commits that notify run one at a time across the whole server. So a process that publishes to one
queue in quick succession says so once in a while, and workers poll that queue meanwhile.
"""

import time

SINGLE = " "
BURST = "+"
"""A payload is one of these two marks, followed by the queue's name."""
BURST_POLL = 0.004
BURST_LASTS = 0.06
"""For how long workers poll after a `BURST`. It allows for the last publish to commit."""

_SILENCE = 0.02
"""After a `BURST`, no notification is sent for this long."""
_QUICK_SUCCESSION = 0.002
_MAX_QUEUES = 10_000


class Notifications:
    """Threads may race here, which can only cause an extra notification."""

    def __init__(self) -> None:
        self._published_at: dict[str, float] = {}
        self._silent_until: dict[str, float] = {}

    def payload(self, queue: str) -> str | None:
        now = time.monotonic()
        if now < self._silent_until.get(queue, 0):
            return None
        if len(self._published_at) > _MAX_QUEUES:
            self._published_at, self._silent_until = {}, {}
        previous, self._published_at[queue] = self._published_at.get(queue, 0), now
        if now - max(previous, self._silent_until.get(queue, 0)) > _QUICK_SUCCESSION:
            return SINGLE + queue
        self._silent_until[queue] = now + _SILENCE
        return BURST + queue
