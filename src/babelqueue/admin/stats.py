"""Queue sizes, now and over time."""

import time
from collections import deque
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from babelqueue.admin.queues import KnownQueue, existing_queues, require_queue
from babelqueue.app import BabelQueue, Stats
from babelqueue.core.validation import check_choice
from babelqueue.exceptions import UnsupportedError

OVERDUE_ADVICE = "nothing returns delayed messages; start a worker or 'babelqueue reinject'"
_STATES = ("ready", "delayed", "in-flight", "dead")
_TREND_READINGS = 30


def stats_of(app: BabelQueue, queue: KnownQueue) -> Stats:
    """As `app.stats`, but with what workers know: where dead letters go, and a bound on the age."""
    count = app.transport.admin.count
    if queue.dead_letter_queue == app.dead_letter_queue_of(queue.name):
        stats = app.stats(queue.name)
    else:
        stats = Stats(**asdict(count(queue.name)), dead=count(queue.dead_letter_queue).ready)
    is_overstated = (stats.oldest_age or 0) > queue.longest_wait
    return replace(stats, oldest_age=queue.longest_wait) if is_overstated else stats


def queue_stats(app: BabelQueue, queues: Sequence[str] = ()) -> dict[str, Stats]:
    """For the queues named, or else all that are known. Raises if one does not exist."""
    known = existing_queues(app, queues)
    for queue in known:
        require_queue(app, queue.name)
    return {queue.name: stats_of(app, queue) for queue in known}


def total_size(app: BabelQueue, queues: Sequence[str], states: Iterable[str] = ("ready",)) -> int:
    """Raises, and does not count 0, if the broker cannot count one of the states."""
    total, all_stats = 0, queue_stats(app, queues).values()
    for state in set(states):
        check_choice("state", state, _STATES)
        for stats in all_stats:
            if (count := getattr(stats, state.replace("-", "_"))) is None:
                raise UnsupportedError(f"{app.transport.traits.name} cannot count {state} messages")
            total += count
    return total


class Reading(Struct, frozen=True):
    """A rate is the change since the previous reading, or None if that is not known."""

    stats: Stats
    ready_per_second: float | None
    dead_per_second: float | None
    trend: list[int]
    """The latest counts of ready messages, the oldest first."""


class StatsHistory:
    """Remembers recent readings, to give rates and trends."""

    def __init__(self, app: BabelQueue, queues: Sequence[str] = ()) -> None:
        self._app = app
        self._queues = queues
        self._known: dict[str, KnownQueue] = {}
        self._histories: dict[str, deque[tuple[float, Stats]]] = {}

    def read(self) -> dict[str, Reading]:
        # The broker stops listing a queue that has drained, but an operator still wants to see it.
        self._known |= {queue.name: queue for queue in existing_queues(self._app, self._queues)}
        latest = {name: stats_of(self._app, queue) for name, queue in self._known.items()}
        now = time.monotonic()
        return {queue: self._record(queue, stats, now) for queue, stats in latest.items()}

    def _record(self, queue: str, stats: Stats, now: float) -> Reading:
        history = self._histories.setdefault(queue, deque(maxlen=_TREND_READINGS))
        then, before = history[-1] if history else (now, stats)
        history.append((now, stats))
        return Reading(
            stats,
            _rate(before.ready, stats.ready, now - then),
            _rate(before.dead, stats.dead, now - then),
            [past.ready or 0 for _, past in history],
        )


def _rate(before: int | None, after: int | None, seconds: float) -> float | None:
    if before is None or after is None or not seconds:
        return None
    return round((after - before) / seconds, 1)
