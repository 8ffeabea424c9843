"""The fetched records of one consumer: which go out next, which wait, and which are held."""

import heapq
import math
import time
from collections import deque
from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka.progress import Entry

READY_RECORDS = 5_000
READY_BYTES = 3 * 2**20
"""Fetching stops while this much is ready to go out."""
MAX_RECORDS = 8_000
MAX_BYTES = 8 * 2**20
"""Fetching stops while this much is unsettled, most of it waiting for a retry."""


class Backlog:
    """Not thread-safe."""

    def __init__(self) -> None:
        self.held: dict[Delivery, Entry] = {}
        self.uncommitted = 0
        """How many finished records no commit has covered yet."""
        self._ready: deque[Entry] = deque()
        self._waiting: list[tuple[int, int, Entry]] = []
        """A heap, by the time when each is due."""
        self._behind_key: dict[bytes | None, list[Entry]] = {}
        """For the key of each waiting record, the later records that must not overtake it."""
        self._tie_breakers = count()
        self._bytes = 0
        self._ready_bytes = 0

    def has_room(self) -> bool:
        if len(self._ready) >= READY_RECORDS or self._ready_bytes >= READY_BYTES:
            return False
        waiting = len(self._waiting) + sum(map(len, self._behind_key.values()))
        return waiting + len(self._ready) < MAX_RECORDS and self._bytes < MAX_BYTES

    def extend(self, entries: Sequence[Entry]) -> None:
        size = sum([entry.size for entry in entries])
        self._ready += entries
        self._ready_bytes += size
        self._bytes += size

    def take(self, limit: int) -> list[Delivery]:
        """Hold the next that are due."""
        now = time.time() * 1000
        self._wake(now)
        ready, behind = self._ready, self._behind_key
        taken: list[Delivery] = []
        size = 0
        while ready and len(taken) < limit and size < BATCH_BYTES:
            entry = ready.popleft()
            delivery = entry.delivery
            self._ready_bytes -= entry.size
            if behind and delivery.key in behind:
                behind[delivery.key].append(entry)
            elif entry.due > now:
                heapq.heappush(self._waiting, (entry.due, next(self._tie_breakers), entry))
                if delivery.key is not None:
                    behind[delivery.key] = []
            elif entry.progress.is_leaving:
                self._bytes -= entry.size
            else:
                if entry.attempts:
                    delivery.attempts = entry.attempts
                entry.may_be_running = True
                self.held[delivery] = entry
                taken.append(delivery)
                size += entry.size
                if delivery.lapses:
                    entry.progress.needs_commit = True
        return taken

    def seconds_until_due(self) -> float:
        return self._waiting[0][0] / 1000 - time.time() if self._waiting else math.inf

    def finish(self, entry: Entry) -> None:
        progress = entry.progress
        if progress.entries.get(entry.offset) is entry:
            del progress.entries[entry.offset]
            if progress.crashes:
                progress.crashes.pop(entry.offset, None)
        progress.needs_commit = True
        self.uncommitted += 1
        self._bytes -= entry.size

    def note_stopped(self, delivery: Delivery) -> None:
        """It stays held, but no rebalance need wait for it, and no death is its fault."""
        if entry := self.held.get(delivery):
            entry.may_be_running = False
            entry.progress.needs_commit = True

    def give_back(self, entries: Sequence[Entry]) -> None:
        """They go first, each as a new delivery, so that the old one is stale."""
        for entry in entries:
            entry.delivery = replace(entry.delivery)
            entry.may_be_running = False
            entry.progress.needs_commit = True
        self._put_first(entries)

    def is_running_any_leaving(self) -> bool:
        return any(each.may_be_running and each.progress.is_leaving for each in self.held.values())

    def drop_leaving(self) -> None:
        """Forget the records of partitions that are no longer ours."""
        self._wake(math.inf)
        self.held = {d: entry for d, entry in self.held.items() if not entry.progress.is_leaving}
        staying = [entry for entry in self._ready if not entry.progress.is_leaving]
        self._ready.clear()
        self._ready_bytes = 0
        self._bytes = sum(entry.size for entry in self.held.values())
        self.extend(staying)

    def _wake(self, now: float) -> None:
        due: list[Entry] = []
        while self._waiting and self._waiting[0][0] <= now:
            entry = heapq.heappop(self._waiting)[2]
            due += [entry, *self._behind_key.pop(entry.delivery.key, ())]
        self._put_first(due)

    def _put_first(self, entries: Sequence[Entry]) -> None:
        self._ready.extendleft(reversed(entries))
        self._ready_bytes += sum([entry.size for entry in entries])
