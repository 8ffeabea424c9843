"""The fetched records of one consumer: those that are ready, in backoff, or held by the worker."""

import heapq
import math
import time
from collections import deque
from collections.abc import Sequence
from itertools import count

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka.offset_tracker import PendingRecord

RECORD_OVERHEAD = 600
"""The memory that a pending record takes beyond its body, key and headers."""
_READY_BYTES = 5 * 2**20
"""Fetching stops while this much is ready. Topics that are busy together divide it."""
_MIN_BYTES = 2**18
"""A topic may have this much, whatever the other topics have."""
_MIN_REDELIVERED_PER_KEY = 16


class MemoryBudget:
    """Shared by the buffers of one transport. Single operations on a set need no lock."""

    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.buffers: set[RecordBuffer] = set()
        self.busy: set[RecordBuffer] = set()
        """The buffers that have ready records."""

    def is_spent(self) -> bool:
        return sum([buffer.size for buffer in self.buffers.copy()]) >= self.max_bytes

    def ready_bytes(self) -> int:
        return max(_READY_BYTES // max(len(self.busy), 1), _MIN_BYTES)


class RecordBuffer:
    """Not thread-safe."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.held: dict[Delivery, PendingRecord] = {}
        self.uncommitted = 0
        """How many finished records no commit has covered yet."""
        self.size = 0
        """The memory of all its records."""
        self._budget = budget
        self._ready: deque[PendingRecord] = deque()
        self._ready_bytes = 0
        self._in_backoff: list[tuple[int, int, PendingRecord]] = []
        """A heap, by the time when each is due."""
        self._tie_breakers = count()
        self._behind_backoff: dict[bytes | None, list[PendingRecord]] = {}
        """For the key of each record in backoff, the later records that must not overtake it."""
        self._takes_before_waking = 0
        self._redelivered: dict[bytes | None, set[PendingRecord]] = {}
        """By key, the held records that have had a lease expiry."""
        self._behind_redelivered: dict[bytes | None, list[PendingRecord]] = {}

    def has_room(self) -> bool:
        if self._ready_bytes >= self._budget.ready_bytes():
            return False
        return self.size < _MIN_BYTES or not self._budget.is_spent()

    def has_ready(self) -> bool:
        return bool(self._ready)

    def extend(self, records: Sequence[PendingRecord]) -> None:
        size = sum([record.size for record in records])
        self._ready += records
        self._ready_bytes += size
        self.size += size
        (self._budget.busy.add if self._ready else self._budget.busy.discard)(self)

    def take(self, limit: int) -> list[Delivery]:
        """Hold up to `limit` records that are due, in the order of each key."""
        now = time.time() * 1000
        ready, behind = self._ready, self._behind_backoff
        taken: list[Delivery] = []
        size = 0
        # Due records go first, and then as many others. Otherwise records that keep coming due,
        # such as released ones, would take every turn.
        if self._takes_before_waking <= 0:
            self._takes_before_waking = 2 * self._wake(now, limit)
        while len(taken) < limit and size < BATCH_BYTES and (ready or self._wake(now, limit)):
            record = ready.popleft()
            delivery = record.delivery
            self._ready_bytes -= record.size
            if behind and delivery.key in behind:
                behind[delivery.key].append(record)
            elif record.due:  # Also when overdue, so that it goes out in order of due time.
                heapq.heappush(self._in_backoff, (record.due, next(self._tie_breakers), record))
                if delivery.key is not None:
                    behind[delivery.key] = []
            elif record.tracker.is_revoked:
                self.size -= record.size
            elif not (delivery.lapses or self._redelivered) or self._may_redeliver(record, limit):
                if record.attempts:
                    delivery.attempts = record.attempts
                record.may_be_running = True
                self.held[delivery] = record
                taken.append(delivery)
                size += record.size
        self._takes_before_waking -= len(taken)
        if not ready:
            self._budget.busy.discard(self)
        return taken

    def seconds_until_due(self) -> float:
        return self._in_backoff[0][0] / 1000 - time.time() if self._in_backoff else math.inf

    def finish(self, record: PendingRecord) -> None:
        tracker = record.tracker
        if tracker.pending.get(record.offset) is record:
            del tracker.pending[record.offset]
            if tracker.crashes:
                tracker.crashes.pop(record.offset, None)
        tracker.needs_commit = True
        self.uncommitted += 1
        self.size -= record.size
        if self._redelivered:
            self._end_redelivery(record, is_returning=False)

    def note_stopped(self, delivery: Delivery) -> None:
        """It stays held, but no rebalance waits for it, and no lease expiry is counted for it."""
        if record := self.held.get(delivery):
            record.may_be_running = False
            record.tracker.needs_commit = True

    def give_back(self, records: Sequence[PendingRecord]) -> None:
        """Put records back at the front, each as a new delivery so that its old one is stale."""
        for record in records:
            record.delivery = record.delivery.again()
            record.may_be_running = False
            record.tracker.needs_commit = True
            self._end_redelivery(record, is_returning=True)
        self._put_first(records)

    def is_running_any_revoked(self) -> bool:
        return any(each.may_be_running and each.tracker.is_revoked for each in self.held.values())

    def drop_revoked(self) -> None:
        """Forget the records of partitions that are no longer ours."""
        for record in self.held.values():
            self._end_redelivery(record, is_returning=True)
        self._redelivered.clear()
        while self._in_backoff:
            self._put_first(self._pop_backoff())
        self.held = {d: record for d, record in self.held.items() if not record.tracker.is_revoked}
        staying = [record for record in self._ready if not record.tracker.is_revoked]
        self._ready.clear()
        self._ready_bytes = 0
        self.size = sum(record.size for record in self.held.values())
        self.extend(staying)

    def _may_redeliver(self, record: PendingRecord, limit: int) -> bool:
        """Whether a redelivered record may go out. If not, it now waits behind its key.

        Every held record gets another lease expiry if the worker dies, though only one of a key
        runs at a time. So a key's backlog is redelivered a batch at a time.
        """
        key = record.delivery.key
        if key in self._behind_redelivered:
            self._behind_redelivered[key].append(record)
            return False
        if record.delivery.lapses:
            record.tracker.needs_commit = True
            if key is not None:
                held = self._redelivered.setdefault(key, set())
                held.add(record)
                if len(held) >= max(limit, _MIN_REDELIVERED_PER_KEY):
                    self._behind_redelivered[key] = []
        return True

    def _end_redelivery(self, record: PendingRecord, *, is_returning: bool) -> None:
        key = record.delivery.key
        if (held := self._redelivered.get(key)) is None:
            return
        held.discard(record)
        if is_returning or not held:
            self._put_first(self._behind_redelivered.pop(key, ()))
        if not held:
            del self._redelivered[key]

    def _wake(self, now: float, limit: int) -> int:
        """Make up to `limit` due records ready, with those behind them. Returns how many."""
        due: list[PendingRecord] = []
        while self._in_backoff and self._in_backoff[0][0] <= now and len(due) < limit:
            self._in_backoff[0][2].due = 0
            due += self._pop_backoff()
        self._put_first(due)
        return min(len(due), limit)

    def _pop_backoff(self) -> list[PendingRecord]:
        record = heapq.heappop(self._in_backoff)[2]
        return [record, *self._behind_backoff.pop(record.delivery.key, ())]

    def _put_first(self, records: Sequence[PendingRecord]) -> None:
        self._ready.extendleft(reversed(records))
        self._ready_bytes += sum([record.size for record in records])
