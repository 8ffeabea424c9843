"""Reads and writes the state store for a worker's jobs, in batches, on the state thread."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from babelqueue.core.batching import pop_all
from babelqueue.jobs import debouncing
from babelqueue.jobs.batches import counting, recovery
from babelqueue.jobs.limits.limiter import Limiter
from babelqueue.jobs.runs import READ_VALID_FOR, Run
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.base import Key
from babelqueue.state.thread import NextTurn, StateThread

LookAhead = Callable[[], Sequence[Run]]
"""Gives the runs that will start after the one that asks."""

QUICK = 0.02
"""A job that has run for this long is recorded as running, if it was not before it started."""
_TICK = 0.025
_LOOK_FOR_CANCELLATIONS_EVERY = 0.5
_RETRY_THEN_EVERY = 1.0


class Coordinator:
    def __init__(self, store: JobStore, publisher: Publisher) -> None:
        renew_every = publisher.transport.traits.renew_every
        lease = 3 * renew_every if renew_every else 30
        self.limiter = Limiter(store, min(max(lease, 10), 90))
        self.thread = StateThread(self._turn, self._has_jobs)
        self.running: dict[Run, None] = {}
        self.is_watching = False
        """Whether the thread will look at `running` soon. If not, a job that starts wakes it."""
        self.ended: deque[Run] = deque()
        """Runs whose `state` has yet to be recorded."""
        self._store = store
        self._publisher = publisher
        self._tracker = Tracker(store, alive_for=min(max(lease, 4), 10))
        self._asking: deque[tuple[Run, LookAhead]] = deque()
        self._claiming: deque[Run] = deque()
        self._rechecking: deque[Run] = deque()
        self._unfinished: list[Run] = []
        """Members whose batch's `then` could not be published."""
        self._asked_at = self._looked_at = self._retry_then_at = 0.0

    def ask(self, run: Run, look_ahead: LookAhead) -> NextTurn:
        """Find out whether it may start."""
        self._asking.append((run, look_ahead))
        return self.thread.wake()

    def recheck(self, run: Run) -> NextTurn:
        """Find out again whether it has been superseded."""
        self._rechecking.append(run)
        return self.thread.wake()

    def claim(self, run: Run) -> NextTurn:
        run.is_claimed = True  # The record may come to say so, even if the caller stops waiting.
        self._claiming.append(run)
        return self.thread.wake()

    def _has_jobs(self) -> bool:
        """Only the thread can resume a parked job, so it must outlast an outage for those too."""
        return bool(self.running) or self.limiter.has_parked()

    def _turn(self, has_failed: bool) -> float:
        asking, claiming = pop_all(self._asking), pop_all(self._claiming)
        if has_failed:
            self._store.state.get([Key("job", "is the store back?")])
        if self._rechecking:
            debouncing.skip_superseded(self._store, pop_all(self._rechecking))
        if claiming:
            self._tracker.claim(claiming)
        self._record_ended()
        self._keep_alive()
        self._admit(asking)  # Last, since its answers hold only for a short time.
        now = time.monotonic()
        self.is_watching = False  # Before `running` is read, so that no job starts unnoticed.
        if self.running or self._unfinished or now - self._asked_at < 2 * READ_VALID_FOR:
            self.is_watching = True
            return max(min(_TICK, self.limiter.next_sync - now), 0)
        return 0 if self.ended else max(self.limiter.next_sync - now, 0)

    def _admit(self, asked: list[tuple[Run, LookAhead]]) -> None:
        asking = [run for run, _ in asked]
        # The latest request from each queue sees all that the others would.
        look_aheads = {run.queue: look_ahead for run, look_ahead in asked}.values()
        is_asking = set(asking)
        upcoming = [run for each in look_aheads for run in each() if run not in is_asking]
        if asked:
            self._asked_at = time.monotonic()
            self._read(asking + upcoming, is_backlog=bool(upcoming))
        asking, upcoming = _limited(asking), _limited(upcoming)
        self.limiter.sync(asking, upcoming)
        # Again, since a newer job may have come, and even run, before its key's slot was ours.
        debouncing.skip_superseded(self._store, _limited(asking + upcoming))

    def _read(self, runs: list[Run], is_backlog: bool) -> None:
        at = time.monotonic()
        stale = [run for run in runs if run.fresh_until < at + READ_VALID_FOR / 2 and not run.skip]
        if tracked := [run for run in stale if run.is_tracked]:
            if is_backlog:
                self._tracker.list_upcoming(tracked)
            self._tracker.read(tracked, are_listed=is_backlog)
        debouncing.skip_superseded(self._store, stale)
        if members := [run for run in stale if run.member]:
            counting.skip_ended_members(self._store, members)
        for run in stale:
            run.fresh_until = at + READ_VALID_FOR

    def _keep_alive(self) -> None:
        at = time.monotonic()
        runs = [run for run in self.running.copy() if at - run.started_at > QUICK and not run.state]
        if should_look := at - self._looked_at > _LOOK_FOR_CANCELLATIONS_EVERY:
            self._looked_at = at
        if members := [run for run in runs if run.member]:
            recovery.hand_over_acknowledged(self._store, members)
            if should_look:
                counting.cancel_running_members(self._store, members)
        if tracked := [run for run in runs if run.is_tracked]:
            self._tracker.keep_alive(tracked, should_look)

    def _record_ended(self) -> None:
        runs = pop_all(self.ended)
        if self._unfinished and time.monotonic() > self._retry_then_at:
            runs, self._unfinished = runs + self._unfinished, []
        if not runs:
            return
        try:
            if tracked := [run for run in runs if run.is_tracked]:
                # A job that is recorded as succeeded never runs again, so a crash after that
                # would leave the members that it added uncounted.
                parents = [run for run in tracked if run.new_members and run.state == "succeeded"]
                if parents:
                    counting.count_ended(self._store, self._publisher, parents)
                self._tracker.finish(tracked)
            unfinished = []
            if members := [run for run in runs if run.member]:
                unfinished = counting.count_ended(self._store, self._publisher, members)
                recovery.withdraw_handovers(self._store, [*{*members}.difference(unfinished)])
        except BaseException:
            self.ended.extend(runs)
            raise
        for run in set(runs).difference(unfinished) if unfinished else runs:
            run.is_recorded = True
        if unfinished:
            self._unfinished += unfinished
            self._retry_then_at = time.monotonic() + _RETRY_THEN_EVERY


def _limited(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.limits and not (run.skip or run.due_at)]
