"""One worker's share of a limit, for one key.

A job that finds no room waits in one of two places. If its turn is near, it is *parked*: the worker
keeps it, on no thread. Otherwise it is given a time in the limit's *line*, which all workers
extend, and goes back to the broker until then. So a long backlog is put back about once.
"""

from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from babelqueue.core.limits import Limit
from babelqueue.jobs.runs import Run
from babelqueue.state.base import Key, Record, Write

PARK_FOR = 2.0
"""A job is parked if its turn is expected within this long. It covers brokers' coarsest delays."""
SOONEST_SYNC = 0.02


class Parked(NamedTuple):
    run: Run
    resumed: Future[None]
    since: float


class Pool(ABC):
    """A sync calls `prepare`, then `decide` until its write is applied, and then `apply`.

    All methods but `decide` are called under the `Limiter`'s lock. `at` is the monotonic time, and
    `now` the store's.
    """

    def __init__(self, limit: Limit, key: Key) -> None:
        self.limit = limit
        self.key = key
        self.record: Record | None = None
        self.parked: deque[Parked] = deque()
        self.park_room = 0
        """How many could start within `PARK_FOR`, as of the last sync."""
        self.full_until = 0.0
        """Until when it is not worth asking the store for more."""
        self.keep_until = 0.0
        self.bucket = 0
        """For a rate limit: when its present grants stop counting, in Unix milliseconds."""
        self.free_since = 0.0
        """For a limit of one: since when no job of any worker has been able to use its slot."""
        self.asking: list[Run] = []
        """The jobs that wait for this sync."""
        self.upcoming: list[Run] = []
        """Those that the worker has prefetched."""
        self.may_park = 0
        """How many more the worker as a whole may park."""
        self._passing: list[Run] = []
        self._delays: list[tuple[Run, float]] = []

    @abstractmethod
    def free(self, at: float) -> int:
        """How many jobs may start now."""

    @abstractmethod
    def take(self, at: float) -> float:
        """Count a job that starts. Returns the time by which it must."""

    def give_back(self, at: float, duration: float | None) -> None:  # noqa: B027
        """The job has ended, or with no `duration` never started."""

    def refund(self, bucket: int) -> None:  # noqa: B027
        """A job that a rate limit had counted in this bucket never started."""

    def unused_for(self, at: float) -> float:
        """For how long it has had grants that are too old to use; 0 if it has none."""
        return 0.0

    @abstractmethod
    def drop_unused(self) -> None:
        """Have the next sync give back whatever no job is using."""

    @abstractmethod
    def sync_at(self, at: float) -> float | None:
        """When it next needs the store, or None if it can be forgotten."""

    @abstractmethod
    def prepare(self, at: float, now: float, slack: float) -> None:
        """`slack` is how long a job has lately needed from a sync to its start."""

    @abstractmethod
    def decide(self) -> Write | None: ...

    def apply(self, at: float) -> list[Run]:
        """Returns the jobs that this limit lets pass."""
        for run, delay in self._delays:
            run.due_at = at + delay
        passing = self._passing
        self.asking, self.upcoming, self._passing, self._delays = [], [], [], []
        self.resume(self.free(at))
        return passing

    def resume(self, count: int) -> None:
        while count > 0 and self.parked:
            resumed = self.parked.popleft().resumed
            if resumed.set_running_or_notify_cancel():
                resumed.set_result(None)
                count -= 1

    def _sort_out(self, granted: int, parked: int) -> list[Run]:
        """Let the first jobs pass, leave room to park the next, and return the rest."""
        runs, passing = self.asking + self.upcoming, max(granted - parked, 0)
        self._passing = runs[:passing]
        room = min(self.park_room - max(parked - granted, 0), self.may_park)
        lined_up = []
        for run in runs[passing:]:
            if run.may_park and (room > 0 or run.was_parked):
                room -= 1
            else:
                lined_up.append(run)
        return lined_up
