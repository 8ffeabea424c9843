"""Cancels a job. A flag in its record makes workers skip or interrupt it."""

import time

from babelqueue.jobs.runs import ENDED
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, effective_state, ttl_of
from babelqueue.jobs.tracking.tracker import UNCLAIMED_FOR, is_upcoming
from babelqueue.state.base import Entry, Key, Put, version_of


def cancel(store: JobStore, key: Key, urn: str, even_if_unknown: bool) -> bool:
    """After it returns True, a job that has not started never will. An empty `urn` matches any."""

    def request(entry: Entry[None]) -> Put | None:
        # The time keeps the flag from applying to a later message that is given this id.
        latest = int(max(store.now(), time.time()) * 1000)
        job = RECORDS.decode(entry.record) or JobRecord("unknown", latest, urn, "")
        if job.is_cancel_requested or effective_state(store, job)[0] in ENDED:
            return None
        job.is_cancel_requested = True
        return write(job)

    def conclude(entry: Entry[None]) -> Put | None:
        job = RECORDS.decode(entry.record)
        if not (job and job.is_cancel_requested and job.state in ("queued", "retrying")):
            return None
        job.state, job.finished_at, job.error = "cancelled", store.now(), None
        return write(job)

    def write(job: JobRecord) -> Put:
        ttl = ttl_of(job, store.keep, store.now())
        return Put(key, RECORDS.encode(job), ttl, version_of(entry.record))

    entry = Entry(key, None)
    store.read([entry])
    job = RECORDS.decode(entry.record)
    if not (job.is_of(urn) if job else even_if_unknown):
        return False
    store.update([entry], request, durable=True)
    job = RECORDS.decode(entry.record)
    if job and job.state in ("queued", "unknown") and is_upcoming(store, key):
        time.sleep(UNCLAIMED_FOR)
        store.read([entry])
    store.update([entry], conclude, durable=False)
    job = RECORDS.decode(entry.record)
    return bool(job and job.is_cancel_requested and job.state != "succeeded")
