"""A rate limit. Its record counts the starts that have been granted within the window."""

import math

from msgspec import Struct

from babelqueue.core.limits import Limit
from babelqueue.jobs.limits.pool import PARK_FOR, Pool
from babelqueue.jobs.runs import Run
from babelqueue.state.base import MAX_TTL, Delete, Key, Put, Write, version_of
from babelqueue.state.codec import Codec

# A grant must be used within a short time, and counts from the end of that time, so the limit holds
# however late in it the job starts. Each of these is a share of the window.
_USE_WITHIN = 0.03
_CLOCK_MARGIN = 0.01
_BUCKET = 0.01
_LINE_SPACING = 1 + _USE_WITHIN + _CLOCK_MARGIN + 2 * _BUCKET
"""The line moves a little slower than the limit allows, so that a job which returns finds room."""
_MOST_TO_USE_WITHIN = 0.25
_LINE_GRACE = 5.0


class Window(Struct, array_like=True):
    """Add new fields at the end, with defaults."""

    buckets: dict[int, int] = {}
    """How many grants stop counting at each time, in Unix milliseconds."""
    line_ends_at: float = 0.0
    busy_at: float = 0.0
    """When half of the limit was last in use."""


WINDOWS = Codec(Window)


class RatePool(Pool):
    def __init__(self, limit: Limit, key: Key) -> None:
        super().__init__(limit, key)
        self._grants = 0
        self._use_by = 0.0
        self._refunds: list[tuple[int, int]] = []

    def free(self, at: float) -> int:
        return self._grants if at < self._use_by else 0

    def take(self, at: float) -> float:
        self._grants -= 1
        return self._use_by

    def refund(self, bucket: int) -> None:
        self._refunds.append((bucket, 1))

    def unused_for(self, at: float) -> float:
        return max(at - self._use_by, 0) if self._grants else 0.0

    def drop_unused(self) -> None:
        self._use_by = 0.0

    def sync_at(self, at: float) -> float | None:
        if self._refunds:
            return at
        if self._grants:
            return self._use_by
        return self.full_until if self.parked else None

    def prepare(self, at: float, now: float, slack: float) -> None:
        # Grants that are still good were made for jobs that are about to take them.
        self._promised = self.free(at)
        self._unused = [(self.bucket, self._grants), *self._refunds]
        self._grants, self._refunds = 0, []
        self._parked = len(self.parked)
        self._at, self._now, period = at, now, self.limit.period
        use_within = max(min(period * _USE_WITHIN, _MOST_TO_USE_WITHIN), slack)
        self._use_by = at + use_within
        step = max(round(period * _BUCKET * 1000), 1)
        ends_at = now + use_within + period + min(period * _CLOCK_MARGIN, _MOST_TO_USE_WITHIN)
        self.bucket = math.ceil(ends_at * 1000 / step) * step

    def decide(self) -> Write | None:
        count, period, now = self.limit.count, self.limit.period, self._now
        window = WINDOWS.decode(self.record) or Window()
        unused = 0
        for bucket, number in self._unused:
            unused += number
            if bucket in window.buckets:
                window.buckets[bucket] -= number
        buckets = {ms: n for ms, n in window.buckets.items() if ms > now * 1000 and n > 0}
        ahead = self._promised + self._parked
        wanted, used = ahead + len(self.asking) + len(self.upcoming), sum(buckets.values())
        self._granted = granted = max(min(wanted, count - used), 0)
        if granted:
            buckets[self.bucket] = buckets.get(self.bucket, 0) + granted
        if now - window.busy_at > 2 * period + _LINE_GRACE:
            window.line_ends_at = 0.0  # Those in the line are gone, as after a purge.
        if 2 * (used + granted) >= count:
            window.busy_at = now
        frees_at = min(buckets) / 1000 if used + granted >= count else now
        self._frees_in = frees_at - now
        soon = sum([n for ms, n in buckets.items() if ms <= (now + PARK_FOR) * 1000])
        self.park_room = max(soon, int(count * PARK_FOR / period)) if soon else 0
        self._delays = []
        for run in self._sort_out(granted, ahead):
            window.line_ends_at = max(window.line_ends_at, frees_at)
            self._delays.append((run, window.line_ends_at - now))
            window.line_ends_at += period * _LINE_SPACING / count
        if not (granted or unused or self._delays):
            return None
        if not buckets:
            return Delete(self.key, version_of(self.record))
        window.buckets = buckets
        grace = period / 10 + _LINE_GRACE if window.line_ends_at > now else 0
        ttl = min(max(buckets) / 1000 - now + grace, MAX_TTL)
        return Put(self.key, WINDOWS.encode(window), ttl, version_of(self.record))

    def apply(self, at: float) -> list[Run]:
        self._grants = self._granted
        self.full_until = self._at + min(self._frees_in, PARK_FOR)
        return super().apply(at)
