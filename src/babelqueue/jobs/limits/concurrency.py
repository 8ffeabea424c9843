"""A concurrency limit. Its record says how many slots each worker holds, each under a lease.

A worker runs one job after another in the slots that it holds, without asking the store. It gives
back those that it has stopped using, and one more now and then if another worker has none.
"""

import math
import random

from msgspec import Struct

from babelqueue.core.limits import Limit
from babelqueue.jobs.limits.pool import PARK_FOR, SOONEST_SYNC, Pool
from babelqueue.jobs.runs import READ_VALID_FOR, Run
from babelqueue.state.base import Delete, Key, Put, Write, version_of
from babelqueue.state.codec import Codec

_SYNC_EVERY = 0.5
_TURN = 1.0
"""After holding its slots this long, a worker gives one up to another that has none."""
_WAITER_LEASE = 3.0
_LINE_SPACING = 0.8
"""Jobs return sooner than slots are expected to free up, since the estimate may be too long."""
_SHORTEST_GUESS = 0.01
_LEAST_CAP = 30.0
"""An estimate can be far off, so a job waits at most this long, or else twice its age."""
_LINE_GRACE = 5.0


class Slots(Struct, array_like=True):
    """Add new fields at the end, with defaults."""

    progress_at: float
    """When a job last ended, or else when the first began."""
    holders: dict[int, tuple[int, float]] = {}
    """For each worker, its slots and the end of their lease."""
    waiters: dict[int, tuple[float, float]] = {}
    """For each worker that wants a slot and has none: since when, and until when that holds."""
    duration: float = 0.0
    """How long jobs have lately taken."""
    line_ends_at: float = 0.0


SLOTS = Codec(Slots)


class _Sync(Struct):
    """One sync. Handlers go on meanwhile, so it works from a copy of the pool's numbers."""

    at: float
    now: float
    owned: int
    busy: int
    parked: int
    has_progressed: bool

    # Set by `decide`
    recorded: int = 0
    """How many slots the record gives us."""
    usable: int = 0
    """The same, unless all the workers together hold more than the limit."""
    lease_left: float = 0.0
    is_waiting: bool = False
    others_wait: bool = False
    poll_every: float = 0.0


class ConcurrencyPool(Pool):
    def __init__(self, limit: Limit, key: Key, worker: int, lease: float) -> None:
        super().__init__(limit, key)
        self._worker = worker
        self._lease = lease
        self._owned = 0
        """The slots in which jobs may start, until `_use_by`."""
        self._busy = 0
        self._recorded = 0
        """How many slots the record may say that we hold."""
        self._is_in_record = False
        self._use_by = self._synced_at = self._held_since = 0.0
        self._expected, self._expected_until = 0, 0.0
        """Prefetched jobs that a slot is kept for."""
        self._peak, self._peak_since = 0, 0.0
        """The most slots that have lately been busy at once. The rest can be given back."""
        self._must_yield = False
        self._duration, self._has_progressed = 0.0, False

    def free(self, at: float) -> int:
        return self._owned - self._busy if at < self._use_by and self._owned > self._busy else 0

    def take(self, at: float) -> float:
        self._busy += 1
        self._expected -= 1
        self._peak = max(self._peak, self._busy)
        return math.inf

    def give_back(self, at: float, duration: float | None) -> None:
        self._busy -= 1
        if duration is not None:
            self._duration += (duration - self._duration) * (0.2 if self._duration else 1)
            self._has_progressed, self.free_since = True, at
        if self._must_yield and self._owned > self._busy:
            self._owned, self._must_yield = self._owned - 1, False
        self.resume(min(self.free(at), 1))

    def drop_unused(self) -> None:
        self._owned = min(self._owned, self._busy)

    def sync_at(self, at: float) -> float | None:
        if at - self._peak_since >= SOONEST_SYNC:
            is_expecting = self._expected > 0 and at < self._expected_until
            self._owned = min(self._owned, max(self._peak, is_expecting) + len(self.parked))
            self._peak, self._peak_since = self._busy, at
        held = max(self._owned, self._busy)
        if held < self._recorded or (self._is_in_record and not (held or self.parked)):
            return at
        if self.parked:
            return self._synced_at + SOONEST_SYNC if self.free(at) else self.full_until
        return self._synced_at + min(_SYNC_EVERY, self._lease / 6) if held else None

    def prepare(self, at: float, now: float, slack: float) -> None:
        self._sync = _Sync(at, now, self._owned, self._busy, len(self.parked), self._has_progressed)
        self._has_progressed = False
        # Set now, because a write whose reply is lost may have been applied.
        self._is_in_record = True

    def decide(self) -> Write | None:
        sync, now = self._sync, self._sync.now
        slots = self._live_slots(now)
        held, held_until = slots.holders.pop(self._worker, (0, 0.0))
        since, waits_until = slots.waiters.pop(self._worker, (now, 0.0))
        needed = max(sync.busy + sync.parked + len(self.asking), 1 if self.upcoming else 0)
        self._share_out(slots, needed, held, since)
        if sync.has_progressed:
            slots.progress_at, slots.duration = now, self._duration
        self._place_jobs(slots, needed)

        is_changed = sync.recorded != held or sync.is_waiting != bool(waits_until)
        must_renew = (sync.recorded and held_until - now < self._lease * 2 / 3) or (
            sync.is_waiting and waits_until - now < _WAITER_LEASE * 2 / 3
        )
        if not (is_changed or must_renew or self._delays or sync.has_progressed):
            sync.lease_left = held_until - now
            return None
        sync.lease_left = self._lease
        if sync.recorded:
            slots.holders[self._worker] = sync.recorded, now + self._lease
        elif sync.is_waiting:
            slots.waiters[self._worker] = since, now + _WAITER_LEASE
        return self._write_of(slots, now)

    def apply(self, at: float) -> list[Run]:
        sync = self._sync
        if not self._owned or at >= self._use_by:
            self.free_since = at
        # A slot that was given up during the sync stays given up.
        self._owned = max(sync.usable - (sync.owned - self._owned), min(self._busy, sync.usable))
        self._synced_at, self._use_by = at, sync.at + sync.lease_left / 2
        if not self._recorded:
            self._held_since = at
        self._recorded, self._is_in_record = sync.recorded, bool(sync.recorded or sync.is_waiting)
        self._must_yield = sync.others_wait and at - self._held_since > _TURN
        if self._must_yield:
            self._held_since = at - _TURN / 2
        self._peak, self._peak_since = max(self._peak, self._owned if self.asking else 0), at
        if self.upcoming:
            self._expected, self._expected_until = len(self._passing), at + READ_VALID_FOR
        has_all = sync.usable >= self.limit.count
        is_full = has_all or self.parked or len(self._passing) < len(self.asking)
        poll_every = min(_SYNC_EVERY if has_all else sync.poll_every, self._lease / 6)
        self.full_until = at + poll_every if is_full else 0.0
        return super().apply(at)

    def _live_slots(self, now: float) -> Slots:
        slots = SLOTS.decode(self.record) or Slots(now)
        slots.holders = {who: it for who, it in slots.holders.items() if it[1] > now}
        slots.waiters = {who: it for who, it in slots.waiters.items() if it[1] > now}
        if not (slots.holders or slots.waiters) and now - slots.progress_at > _LINE_GRACE:
            slots.progress_at, slots.line_ends_at = now, 0.0
        return slots

    def _share_out(self, others: Slots, needed: int, held: int, waiting_since: float) -> None:
        """Decide how many slots are ours. Workers that have waited longer come first."""
        sync, wanted = self._sync, max(needed, self._sync.owned)
        room = self.limit.count - sum([number for number, _ in others.holders.values()])
        earlier = sum([since < waiting_since for since, _ in others.waiters.values()])
        # Running jobs keep their slots even if the lease has ended, so that others count them.
        sync.recorded = max(min(wanted, room - earlier), min(held, sync.owned), sync.busy)
        sync.usable = min(sync.recorded, max(room, 0))
        sync.is_waiting = wanted > 0 and not sync.recorded
        sync.others_wait = bool(others.waiters)

    def _place_jobs(self, slots: Slots, needed: int) -> None:
        """Decide which jobs start, which may be parked, and when the rest are to return."""
        sync, count = self._sync, self.limit.count
        duration = max(slots.duration or _SHORTEST_GUESS, sync.now - slots.progress_at)
        sync.poll_every = min(max(duration / 20, SOONEST_SYNC), 1.0)
        self.park_room = max(int(count * PARK_FOR / duration), 2 * count)
        if sync.usable < needed:
            self._line_up(slots, self._sort_out(sync.usable - sync.busy, sync.parked))
        else:
            self._passing, self._delays = self.asking + self.upcoming, []

    def _line_up(self, slots: Slots, runs: list[Run]) -> None:
        now = self._sync.now
        # While no job ends, the line starts ever later. Its spacing stays, since one slow job says
        # little about the rest, and the limit would go unused while they came back one by one.
        starts_at = now + (now - slots.progress_at) / 2
        spacing = (slots.duration or _SHORTEST_GUESS) * _LINE_SPACING / self.limit.count
        self._delays = []
        for run in runs:
            cap = max(_LEAST_CAP, 2 * (now - run.created_at / 1000) if run.created_at else 0)
            due_at = max(slots.line_ends_at, starts_at) + spacing
            if due_at - now <= cap:
                slots.line_ends_at = due_at
                self._delays.append((run, due_at - now))
            else:
                self._delays.append((run, cap * random.uniform(0.25, 1)))

    def _write_of(self, slots: Slots, now: float) -> Write:
        ends = [until for _, until in (*slots.holders.values(), *slots.waiters.values())]
        if slots.line_ends_at > now:
            ends.append(now + _LINE_GRACE)
        if not ends:
            return Delete(self.key, version_of(self.record))
        return Put(self.key, SLOTS.encode(slots), max(ends) - now, version_of(self.record))
