"""A concurrency limit. Its record says how many slots each worker holds, each under a lease.

A worker runs one job after another in the slots that it holds, without asking the store.
"""

import math
import random

from msgspec import Struct

from babelqueue.core.limits import Limit
from babelqueue.jobs.limits.pool import PARK_FOR, SOONEST_SYNC, Pool
from babelqueue.jobs.runs import READ_VALID_FOR, Run
from babelqueue.jobs.store import Codec, version_of
from babelqueue.state.base import Delete, Key, Put, Write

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


class _Slots(Struct, array_like=True):
    progress_at: float
    """When a job last ended, or else when the first began."""
    holders: dict[int, tuple[int, float]] = {}
    """For each worker, its slots and the end of their lease."""
    waiters: dict[int, tuple[float, float]] = {}
    """For each worker that wants a slot and has none: since when, and until when that holds."""
    duration: float = 0.0
    line_ends_at: float = 0.0


_RECORDS = Codec(_Slots)


class ConcurrencyPool(Pool):
    def __init__(self, limit: Limit, key: Key, worker: int, lease: float) -> None:
        super().__init__(limit, key)
        self._worker = worker
        self._lease = lease
        self._owned = self._busy = 0
        self._in_record = False
        self._written = 0
        """How many slots the record may say that we hold."""
        self._use_by = self._synced_at = self._held_since = 0.0
        self._expected, self._expected_until = 0, 0.0
        """Prefetched jobs that a slot is kept for."""
        self._peak, self._peak_since = 0, 0.0
        self._must_yield = False
        self._duration, self._has_progressed = 0.0, False

    def free(self, at: float) -> int:
        return self._owned - self._busy if at < self._use_by else 0

    def take(self, at: float) -> float:
        self._busy += 1
        self._expected -= 1
        self._peak = max(self._peak, self._busy)
        return math.inf

    def give_back(self, at: float, duration: float | None) -> None:
        self._busy -= 1
        if duration is not None:
            self._duration += (duration - self._duration) * (0.2 if self._duration else 1)
            self._has_progressed = True
        if self._must_yield and self._owned > self._busy:
            self._owned, self._must_yield = self._owned - 1, False
        self.resume(min(self.free(at), 1))

    def drop_unused(self) -> None:
        self._owned = self._busy

    def sync_at(self, at: float) -> float | None:
        if at - self._peak_since >= SOONEST_SYNC:
            is_expecting = self._expected > 0 and at < self._expected_until
            needed = max(self._peak, is_expecting) + len(self.parked)
            self._owned = min(self._owned, needed)
            self._peak, self._peak_since = self._busy, at
        if self._owned < self._written or (self._in_record and not (self._owned or self.parked)):
            return at
        if self.parked:
            return self._synced_at + SOONEST_SYNC if self.free(at) else self.full_until
        return self._synced_at + min(_SYNC_EVERY, self._lease / 6) if self._owned else None

    def prepare(self, at: float, now: float, slack: float) -> None:
        self._at, self._now, self._parked = at, now, len(self.parked)
        self._running, self._had = self._busy, self._owned
        self._progressed, self._has_progressed = self._has_progressed, False
        # Set now, because a write whose reply is lost may have been applied.
        self._in_record = True

    def decide(self) -> Write | None:
        count, now, worker = self.limit.count, self._now, self._worker
        slots = _RECORDS.decode(self.record) or _Slots(now)
        holders = {who: it for who, it in slots.holders.items() if it[1] > now}
        waiters = {who: it for who, it in slots.waiters.items() if it[1] > now}
        if not (holders or waiters) and now - slots.progress_at > _LINE_GRACE:
            slots.progress_at, slots.line_ends_at = now, 0.0
        held, held_until = holders.pop(worker, (0, 0.0))
        since, waits_until = waiters.pop(worker, (now, 0.0))

        needed = self._running + self._parked + len(self.asking)
        needed = max(needed, 1 if self.upcoming else 0)
        wanted = max(needed, self._had)
        earlier = sum([began < since for began, _ in waiters.values()])
        available = count - sum([number for number, _ in holders.values()]) - earlier
        # Running jobs keep their slots even if the lease has ended, so that others count them.
        self._granted = granted = max(min(wanted, available), min(held, self._had), self._running)
        self._is_wanted = bool(waiters)
        self._is_waiting = is_waiting = wanted > 0 and not granted

        if self._progressed:
            slots.progress_at, slots.duration = now, self._duration
        duration = max(slots.duration or _SHORTEST_GUESS, now - slots.progress_at)
        self._poll_every = min(max(duration / 20, SOONEST_SYNC), 1.0)
        self.park_room = max(int(count * PARK_FOR / duration), 2 * count)
        if granted < needed:
            self._line_up(slots, self._sort_out(granted - self._running, self._parked), duration)
        else:
            self._passing, self._delays = self.asking + self.upcoming, []

        renew = granted and held_until - now < self._lease * 2 / 3
        refresh = is_waiting and waits_until - now < _WAITER_LEASE * 2 / 3
        is_changed = granted != held or is_waiting != bool(waits_until) or self._delays
        if not (is_changed or renew or refresh or self._progressed):
            self._lease_left = held_until - now
            return None
        self._lease_left = self._lease
        if granted:
            holders[worker] = granted, now + self._lease
        elif is_waiting:
            waiters[worker] = since, now + _WAITER_LEASE
        slots.holders, slots.waiters = holders, waiters
        ends = [until for _, until in (*holders.values(), *waiters.values())]
        ends += [now + _LINE_GRACE] * (slots.line_ends_at > now)
        if not ends:
            return Delete(self.key, version_of(self.record))
        return Put(self.key, _RECORDS.encode(slots), max(ends) - now, version_of(self.record))

    def apply(self, at: float) -> list[Run]:
        if not self._written:
            self._held_since = at
        # A slot that was given up during the sync stays given up.
        self._owned = max(self._granted - (self._had - self._owned), self._busy)
        self._written, self._in_record = self._granted, bool(self._granted or self._is_waiting)
        self._must_yield = self._is_wanted and at - self._held_since > _TURN
        if self._must_yield:
            self._held_since = at - _TURN / 2
        self._synced_at, self._use_by = at, self._at + self._lease_left / 2
        self._peak, self._peak_since = max(self._peak, self._owned * bool(self.asking)), at
        if self.upcoming:
            self._expected, self._expected_until = len(self._passing), at + READ_VALID_FOR
        is_full = self._granted >= self.limit.count or len(self._passing) < len(self.asking)
        poll_every = _SYNC_EVERY if self._granted >= self.limit.count else self._poll_every
        self.full_until = at + poll_every if is_full or self.parked else 0.0
        return super().apply(at)

    def _line_up(self, slots: _Slots, runs: list[Run], duration: float) -> None:
        now, spacing = self._now, duration * _LINE_SPACING / self.limit.count
        self._delays = []
        for run in runs:
            cap = max(_LEAST_CAP, 2 * (now - run.created_at / 1000) if run.created_at else 0)
            due_at = max(slots.line_ends_at, now) + spacing
            if due_at - now <= cap:
                slots.line_ends_at = due_at
                self._delays.append((run, due_at - now))
            else:
                self._delays.append((run, cap * random.uniform(0.25, 1)))
