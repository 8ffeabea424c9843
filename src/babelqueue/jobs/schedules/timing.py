"""When a schedule's ticks fall. Times are Unix milliseconds."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count, takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from babelqueue.core.validation import check_text
from babelqueue.exceptions import ConfigurationError, seconds

NEVER = 2**62
_LEAST_INTERVAL = 0.1


class Timing(Struct, frozen=True, array_like=True):
    cron: str = ""
    tz: str = ""
    every: int = 0

    def ticks_after(self, moment: int) -> Iterator[int]:
        if self.every:
            return count(moment - moment % self.every + self.every, self.every)
        times = CronSim(self.cron, datetime.fromtimestamp(moment // 1000, ZoneInfo(self.tz)))
        ticks = (int(each.timestamp()) * 1000 for each in times)
        # Started in the second 02:10 of a night, cronsim gives the first 02:30, which has passed.
        return (tick for tick in ticks if tick > moment)

    def next_after(self, moment: int) -> int:
        return next(self.ticks_after(moment), NEVER)

    def latest(self, most: int, first: int, last: int) -> list[int]:
        """The latest ticks from `first` to `last`, found without going through all the others."""
        span = 60_000
        while True:
            start = max(first, last - span)
            ticks = deque(takewhile(last.__ge__, self.ticks_after(start - 1)), most)
            if len(ticks) == most or start == first:
                return list(ticks)
            span *= 4


def timing_of(cron: str | None, tz: str | None, every: float | timedelta | None) -> Timing:
    if (cron is None) == (every is None):
        raise ConfigurationError("it needs either cron= or every=")
    if every is not None:
        if tz is not None:
            raise ConfigurationError("tz applies to cron, since every= counts in Unix time")
        if isinstance(every, bool) or (interval := seconds("every", every)) < _LEAST_INTERVAL:
            raise ConfigurationError(f"every must be {_LEAST_INTERVAL} s or more, not {every!r}")
        return Timing(every=round(interval * 1000))
    cron = " ".join(check_text("cron", cron).split())
    tz = "UTC" if tz is None else tz.key if isinstance(tz, ZoneInfo) else check_text("tz", tz)
    try:
        zone = ZoneInfo(tz)
    except (LookupError, ValueError, OSError, TypeError):
        raise ConfigurationError(f"{tz!r} is not a time zone, as 'Europe/Berlin' is") from None
    try:
        first = next(CronSim(cron, datetime.now(zone)), None)
    except (CronSimError, ValueError) as error:
        raise ConfigurationError(
            f"{cron!r} is not a cron expression, as '30 2 * * *' is: {str(error).lower()}"
        ) from None
    if first is None:
        raise ConfigurationError(f"{cron!r} matches no time in the next 50 years")
    return Timing(cron, tz)
