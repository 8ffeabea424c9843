"""How far a worker reserves ahead of its handlers.

Reserving ahead makes batches, and batches make speed; but what one worker holds, no other can run.
So a worker holds its concurrency plus about a tenth of a second of work.
"""

from collections.abc import Callable

from msgspec import Struct

from babelqueue.worker.buffer import Buffer

PREFETCH_SECONDS = 0.1
MAX_PREFETCH = 1_000
MAX_PREFETCH_BYTES = 2**20
MAX_BLOCKED = 20_000
MAX_BLOCKED_BYTES = 8 * 2**20
"""So much may wait behind running keys without counting, so that one key holds up no other."""
_SECONDS_FOR_EACH_RETURNED = 1e-4
"""When a key fails, its blocked deliveries go back to the transport. Fetching them all again at
once would be wasted if it kept failing, so for a while blocked deliveries count as prefetch."""


class Pace:
    """A moving average of how long one job takes. Threads may lose an update, which is harmless."""

    def __init__(self, concurrency: int, clock: Callable[[], float]) -> None:
        self._concurrency = concurrency
        self._clock = clock
        self.seconds = self._slow = 2 * PREFETCH_SECONDS * concurrency
        self.progress_at = clock()

    def record(self, started: float) -> float:
        """Returns how long this job took."""
        self.progress_at = now = self._clock()
        took = now - started
        self.seconds += (took - self.seconds) * 0.1
        return took

    def assume_slow(self) -> None:
        self.seconds = max(self.seconds, self._slow)

    def ahead(self, most: int = MAX_PREFETCH) -> int:
        """How many jobs are done in `PREFETCH_SECONDS`."""
        return int(min(self._concurrency * PREFETCH_SECONDS / (self.seconds + 1e-9), most))


class _Usage(Struct, gc=False):
    ready_bytes: int
    blocked: int
    blocked_bytes: int


class Prefetch:
    """Shared by a worker's queues. `Capacity` calls it under its lock."""

    def __init__(
        self, concurrency: int, queues: int, exempts_blocked: bool, clock: Callable[[], float]
    ) -> None:
        self.pace = Pace(concurrency, clock)
        self._concurrency = concurrency
        # Each other queue may bring one message that it had no room booked for.
        self._most = max(MAX_PREFETCH - (queues - 1), MAX_PREFETCH // 2)
        self.key_credit = max(self._most // 2 // queues, 1)
        """How many blocked deliveries a queue may start between two settlements."""
        self._clock = clock
        self._usage: dict[Buffer, _Usage] = {}
        self._exempts_blocked = exempts_blocked
        self._counts_blocked_until = 0.0

    def room(self, buffer: Buffer, load: int, allowed: float) -> int:
        """How many to reserve now, while the worker holds `load` and its gates allow that many."""
        self.measure(buffer)
        usages = self._usage.values()
        is_large = sum([usage.ready_bytes for usage in usages]) > MAX_PREFETCH_BYTES
        uncounted = self.uncounted()
        # Blocked deliveries can start with no new reserve, so half the bound is left for them.
        ahead = 0 if is_large else self.pace.ahead(self._most // 2 if uncounted else self._most)
        free = min(self._concurrency + ahead - (load - uncounted), allowed)
        # Waiting for half the prefetch keeps batches large; taking only half overlaps the next
        # reserve with the work on this one.
        batch = max(ahead // 2, 1)
        return (
            0 if free < min(batch, max(allowed, 1)) else int(min(free, self._concurrency + batch))
        )

    def measure(self, buffer: Buffer) -> None:
        ready_bytes = sum([len(delivery.body) for delivery in buffer.ready.copy()])
        if ready_bytes or buffer.blocked:
            self._usage[buffer] = _Usage(ready_bytes, buffer.blocked, buffer.blocked_bytes)
        else:
            self._usage.pop(buffer, None)

    def note_admission(self, buffer: Buffer, load: int) -> None:
        if load - buffer.blocked - len(buffer.finished) < self._concurrency:
            # A thread is free, so the time since the last result says nothing about handlers.
            self.pace.progress_at = self._clock()

    def note_halt(self, returned: int) -> None:
        """Look less far ahead, or every failure of one key would return the whole prefetch."""
        if returned > self._concurrency + self.pace.ahead() // 4:
            self.pace.seconds *= 2
            self._counts_blocked_until = self._clock() + returned * _SECONDS_FOR_EACH_RETURNED

    def surplus(self, buffer: Buffer) -> int:
        """How many ready deliveries would wait too long here, now that handlers are slower."""
        waiting, pace = len(buffer.ready), self.pace
        longest_pause = min(max(2 * pace.seconds, 2.5 * PREFETCH_SECONDS), 1.0)
        if waiting and self._clock() - pace.progress_at > longest_pause:
            pace.assume_slow()
            return waiting
        keep = self._concurrency + pace.ahead(self._most)
        return waiting - keep if waiting > 3 * keep else 0

    def uncounted(self) -> int:
        """How many of the blocked deliveries do not count as prefetch."""
        usages = self._usage.values()
        if not (blocked := sum([usage.blocked for usage in usages])):
            return 0
        if not self._exempts_blocked or self._clock() < self._counts_blocked_until:
            return 0
        size = sum([usage.blocked_bytes for usage in usages])
        return min(blocked, MAX_BLOCKED, blocked * MAX_BLOCKED_BYTES // max(size, 1))
