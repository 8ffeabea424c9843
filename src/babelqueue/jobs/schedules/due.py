"""Which of a schedule's due ticks to publish. It does no I/O."""

from msgspec import Struct

from babelqueue.jobs.schedules.declaration import Rules

_LATEST_MAY_WAIT = 60_000
"""A tick is missed once it is this late."""
_EARLIER_MAY_WAIT = 2_000
"""The same, for a tick whose successor is due too."""
_START_SLACK = 1_000
"""A tick just before this worker started may be one that a running worker is about to claim."""
_MOST_ON_TIME = 32


class Due(Struct, frozen=True):
    ticks: list[int]
    missed_since: int = 0
    """The first of the ticks that are left out, if any are."""


def due_ticks(rules: Rules, first: int, now: int, started_at: int) -> Due:
    """For a schedule whose ticks from `first` to `now` are unpublished."""
    most = rules.max_missed if rules.missed == "all" else 0
    ticks = rules.timing.latest(most + _MOST_ON_TIME, first, now)
    on_time = [
        tick
        for tick in ticks
        if tick >= started_at - _START_SLACK
        and now - tick <= (_LATEST_MAY_WAIT if tick == ticks[-1] else _EARLIER_MAY_WAIT)
    ]
    if rules.missed == "once" and not on_time:
        most = 1
    chosen = ticks[max(len(ticks) - len(on_time) - most, 0) :]
    return Due(chosen, 0 if chosen and chosen[0] == first else first)
