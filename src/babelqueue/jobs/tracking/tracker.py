"""The worker's side of tracking.

A run *claims* its job by writing "running" and its holder into the record. Only that run may write
there afterwards, so a worker that has lost its lease overwrites nothing. In a backlog, quick jobs
start without a claim, and their worker lists them as *upcoming* instead, for `cancel` to see.
"""

import time
from collections.abc import Sequence

from babelqueue.jobs.runs import ENDED, READ_VALID_FOR, Run, new_holder
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking import FAILURES_IN
from babelqueue.jobs.tracking.records import (
    RECORDS,
    JobRecord,
    seal,
    sealed_progress,
    sealed_text,
    ttl_of,
)
from babelqueue.state.base import MAX_TTL, Key, Put, version_of

CANCELLED = "it was cancelled"
_UPCOMING = "upcoming", "jobs"
UNCLAIMED_FOR = READ_VALID_FOR + 0.1
"""By this long after its record was read, a job that started without a claim has made one."""
_SUFFIX = 8
"""The list holds only the ends of ids. A wrong match just makes `cancel` wait a moment."""
_PROGRESS_EVERY = 0.1
_WAIT_FOR_OTHER_RUN = 1.0
_FAILURE_GRACE = 60.0
"""The note of a failure is written before the job's record, and must expire after it."""


def is_upcoming(store: JobStore, key: Key) -> bool:
    """Whether a worker may start this job without reading its record again."""
    suffix = _suffixes([key.name])
    return any(suffix in record.value for _, record in store.state.scan_all(*_UPCOMING))


def _suffixes(names: list[str]) -> bytes:
    return "".join([name[-_SUFFIX:] for name in names]).encode(errors="replace")


class Tracker:
    def __init__(self, store: JobStore, alive_for: float) -> None:
        self._store = store
        self._alive_for = alive_for

    def list_upcoming(self, runs: Sequence[Run]) -> None:
        """Before their records are read. `cancel` writes and then reads in the opposite order."""
        collection, partition = _UPCOMING
        key = Key(collection, str(new_holder()), partition)
        names = _suffixes([run.key.name for run in runs])
        self._store.state.commit([[Put(key, names, UNCLAIMED_FOR)]], durable=False)

    def read(self, runs: Sequence[Run], are_listed: bool) -> None:
        self._store.read(runs)
        for run in runs:
            job = self._admit(run)
            run.must_claim = not (are_listed and job and job.state == "queued" and not run.lapses)

    def claim(self, runs: Sequence[Run]) -> None:
        """Afterwards each run is claimed, is no longer tracked, or has a reason not to start."""

        def decide(run: Run) -> Put | None:
            job = self._admit(run)
            # A redrive revives a failed job, but a delivery that another worker took over must not.
            if job and job.state == "failed" and not _is_leased(run):
                run.due_at = time.monotonic() + _WAIT_FOR_OTHER_RUN
            run.is_claimed = bool(job) and not (run.skip or run.due_at)
            return self._as_running(run, job) if job and run.is_claimed else None

        self._store.update(runs, decide, durable=False)

    def keep_alive(self, runs: Sequence[Run], look_for_cancellations: bool) -> None:
        """Claim the running jobs that have not been, and write their progress and liveness."""
        now = time.monotonic()

        def decide(run: Run) -> Put | None:
            if not (job := self._writable(run)):
                run.is_tracked = False
                return None
            if job.is_cancel_requested:
                run.cancel()
            if run not in due:
                return None
            run.is_claimed = True
            return self._as_running(run, job)

        due = {
            run
            for run in runs
            if now - run.written_at > self._alive_for / 4
            or (run.progress != run.progress_written and now - run.written_at > _PROGRESS_EVERY)
        }
        if look_for_cancellations:
            self._store.read(runs)
        self._store.update(runs if look_for_cancellations else list(due), decide, durable=False)

    def finish(self, runs: Sequence[Run]) -> None:
        """Write each run's `state`, which becomes "cancelled" if it failed after a `cancel`."""
        store = self._store
        keep, now = store.keep, store.now()
        to_unix = now - time.monotonic()

        def decide(run: Run) -> Put | None:
            # No handler says whether an unknown URN is tracked, so only a record can.
            if not (run.route or run.record) or not (job := self._writable(run)):
                return None
            if run.state == "retrying" and not (run.is_claimed or run.started_at or run.error):
                return None  # It stopped waiting for a claim, which was then not made.
            if job.is_cancel_requested and run.state != "succeeded":
                run.state, run.error = "cancelled", ""
            assert run.state
            job.state, job.holder, job.checksum = run.state, run.holder, run.checksum
            job.error = sealed_text(store, run.error) if run.error else None
            job.result = run.result and seal(store, run.result)
            if run.started_at:
                job.attempts, job.started_at = run.attempt, run.started_at + to_unix
            if run.progress:
                job.progress = sealed_progress(store, run.progress)
            if job.state in ENDED:
                job.finished_at, ttl = now, keep
            else:
                job.due_at = run.due_at + to_unix
                ttl = ttl_of(job, keep, now)
            return Put(run.key, RECORDS.encode(job), ttl, version_of(run.record))

        if unread := [run for run in runs if not run.fresh_until]:
            store.read(unread)
            for run in unread:
                run.holder_seen = job.holder if (job := RECORDS.decode(run.record)) else 0
        if any(run.state == "failed" and (run.route or run.record) for run in runs):
            self._note_failure()
        store.update(runs, decide, durable=True)

    def _note_failure(self) -> None:
        """Without such a note, a redrive reads no job's record."""
        (collection, partition), keep = FAILURES_IN, self._store.keep
        key = Key(collection, f"{keep:g}", partition)  # Apps may keep records for different times.
        note = Put(key, b"", min(keep + _FAILURE_GRACE, MAX_TTL))
        self._store.state.commit([[note]], durable=False)

    def _admit(self, run: Run) -> JobRecord | None:
        """Note on the run whatever its record says against starting it."""
        job = _record_of(run)
        if job is None or job.state == "succeeded":
            # Other bytes under the same id may be another job, which must not be lost.
            if job and job.checksum == run.checksum:
                run.skip = "succeeded", "it has succeeded already"
            run.is_tracked = False
            return None
        run.holder_seen = job.holder
        if job.is_cancel_requested:
            run.skip = "cancelled", CANCELLED
        elif job.state == "running" and job.holder != run.holder:
            is_later_delivery = (run.attempt, run.lapses) > (job.attempts, job.lapses)
            if not is_later_delivery and self._store.now() < job.alive_until:
                run.due_at = time.monotonic() + _WAIT_FOR_OTHER_RUN
        return job

    def _writable(self, run: Run) -> JobRecord | None:
        """None if another run has taken the record since this one read it."""
        job = _record_of(run)
        is_ours = job and job.holder in (run.holder, run.holder_seen, 0)
        return job if job and is_ours and job.state != "succeeded" else None

    def _as_running(self, run: Run, job: JobRecord) -> Put:
        store, here = self._store, time.monotonic()
        now = store.now()
        run.written_at, run.progress_written = here, run.progress
        job.state, job.holder, job.queue = "running", run.holder, run.queue
        job.attempts, job.lapses, job.finished_at = run.attempt, run.lapses, 0.0
        job.started_at = now - (here - run.started_at if run.started_at else 0)
        job.alive_until = now + self._alive_for
        job.is_at_most_once = bool(run.route and run.route.at_most_once)
        job.progress = sealed_progress(store, run.progress_written)
        ttl = ttl_of(job, max(store.keep, self._alive_for), now)
        return Put(run.key, RECORDS.encode(job), ttl, version_of(run.record))


def _is_leased(run: Run) -> bool:
    call = run.call
    return bool(call and (call.is_settled or call.session.is_surely_leased(call.delivery)))


def _record_of(run: Run) -> JobRecord | None:
    """None if the record belongs to a newer message that has the same id."""
    job = RECORDS.decode(run.record)
    if job is None or job.created_at < run.created_at:
        return JobRecord("queued", run.created_at, run.urn, run.queue)
    if job.state == "unknown":  # It was cancelled before anyone had recorded it.
        is_meant = job.is_of(run.urn)
        return JobRecord("queued", run.created_at, run.urn, run.queue, is_cancel_requested=is_meant)
    return job if job.created_at == run.created_at else None
