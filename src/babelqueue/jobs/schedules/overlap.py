"""Whether a schedule's previous run is unfinished, which its tracking record says."""

from collections.abc import Sequence
from contextlib import suppress

from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.schedules.records import Cursor, Definition
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, effective_state, job_key
from babelqueue.state.base import Key
from babelqueue.transports.base import Transport

_LONGEST_WAIT = 3600
"""A run that has been ready this long without starting may have been deleted."""
_COUNTS_LAG = 60
"""Some brokers take this long to count a message."""


class PreviousRuns:
    """What one turn of the scheduler knows of them."""

    def __init__(self, store: JobStore, transport: Transport) -> None:
        self._store = store
        self._transport = transport
        self._jobs: dict[Key, JobRecord | None] = {}
        self._is_empty: dict[str, bool] = {}

    def read(self, schedules: Sequence[tuple[Definition, Cursor]]) -> None:
        keys = [key for each in schedules for key, _ in _runs_of(*each) if key not in self._jobs]
        if keys:
            records = self._store.state.get(keys)
            self._jobs.update(zip(keys, map(RECORDS.decode, records), strict=True))

    def is_unfinished(self, definition: Definition, cursor: Cursor, now: int) -> bool:
        self.read([(definition, cursor)])
        return bool(cursor.claims) or any(
            self._is_under_way(job, (now - sent_at) / 1000)
            for key, sent_at in _runs_of(definition, cursor)
            if (job := self._jobs[key])
        )

    def _is_under_way(self, job: JobRecord, age: float) -> bool:
        state, _ = effective_state(self._store, job)
        if state not in ("queued", "retrying"):
            return state == "running"
        # Nothing updates the record of a message that was purged, or that another SDK handled.
        is_new = state == "queued"
        waited = age if is_new else self._store.now() - max(job.due_at, job.alive_until)
        return waited < _COUNTS_LAG or (waited < _LONGEST_WAIT and not self._holds_none(job.queue))

    def _holds_none(self, queue: str) -> bool:
        if queue not in self._is_empty:
            self._is_empty[queue] = False
            with suppress(BabelQueueError):
                counts = self._transport.admin.count(queue)
                self._is_empty[queue] = counts.ready == counts.delayed == counts.in_flight == 0
        return self._is_empty[queue]


def _runs_of(definition: Definition, cursor: Cursor) -> list[tuple[Key, int]]:
    """The key of each previous run's record, and when it was sent."""
    runs = (cursor.last_id, cursor.last_sent_at), (cursor.manual_id, cursor.manual_at)
    names = definition.subscribers or [""]
    return [(job_key(run_id, name), at) for run_id, at in runs if run_id for name in names]
