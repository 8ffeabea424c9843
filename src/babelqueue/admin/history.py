"""What workers have handled in the last hour or day. Each reading is two calls to the store."""

from collections.abc import Sequence

from msgspec import Struct

from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_choice
from babelqueue.worker.monitoring.records import COUNTS, OTHER_URNS, SPANS, Totals

__all__ = ["OTHER_URNS", "History", "Period", "Totals", "read_history"]


class Period(Struct, frozen=True):
    start: int
    """Unix seconds."""
    totals: Totals


class History(Struct, frozen=True):
    step: int
    """The seconds in a period: a minute for an hour, and a quarter of an hour for a day."""
    periods: list[Period]
    """The oldest first, with no gaps. The last has not ended yet."""
    by_urn: dict[str, Totals]
    """Over the whole span, the busiest first. See `OTHER_URNS`."""
    totals: Totals


def read_history(
    app: BabelQueue,
    queue: str | Sequence[str] | None = None,
    span: str = "hour",
    *,
    urn: str | None = None,
) -> History:
    """For the given queues and URN, or for all. `span` is "hour" or "day".

    Raises `ConfigurationError` if the app has no state store.
    """
    check_choice("span", span, tuple(SPANS))
    store, chosen = app.features.state("history"), SPANS[span]
    last = chosen.start_of(store.now())
    starts = [last - chosen.step * ago for ago in reversed(range(chosen.periods))]
    queues = [queue] if isinstance(queue, str) else list(dict.fromkeys(queue or [""]))
    records = store.get([chosen.key(name, start) for name in queues for start in starts])
    periods, overall = [Period(start, Totals()) for start in starts], Totals()
    by_urn: dict[str, Totals] = {}
    for period, counts in zip(periods * len(queues), map(COUNTS.decode, records), strict=True):
        for name, totals in counts.by_urn.items() if counts else ():
            if urn in (None, name):
                period.totals.add(totals)
                by_urn.setdefault(name, Totals()).add(totals)
    for period in periods:
        overall.add(period.totals)
    busiest = dict(sorted(by_urn.items(), key=lambda each: -each[1].runs))
    return History(chosen.step, periods, busiest, overall)
