"""The status of tracked jobs and of batches, and their cancellation.

Each function raises `ConfigurationError` if the app has no state store.
"""

from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_count, check_id
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.records import BatchStatus
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import RECORDS, JobStatus, job_key, status_of

__all__ = [
    "BatchStatus",
    "JobStatus",
    "batch_status",
    "cancel_batch",
    "cancel_job",
    "job_status",
    "list_batches",
    "undecrypted_status",
]


def job_status(app: BabelQueue, id: str, subscriber: str | None = None) -> JobStatus:
    """Its state is "unknown" if the job is not tracked, or its record has expired."""
    app.features.require("a job's status")
    return app.job_handle(id, subscriber=subscriber).status()


def undecrypted_status(app: BabelQueue, id: str, subscriber: str | None = None) -> JobStatus:
    """As `job_status`, but as an app without the key sees it, even if this one has the key."""
    store = app.features.require("a job's status").store
    (record,) = store.state.get([job_key(check_id("a job's id", id), subscriber)])
    return status_of(JobStore(store.state, store.keep, None), id, RECORDS.decode(record))


def cancel_job(app: BabelQueue, id: str, subscriber: str | None = None) -> bool:
    """False if it had already succeeded or failed.

    For an unknown job the request is kept, but it has an effect only if the handler is tracked.
    """
    app.features.require("cancelling a job")
    return app.job_handle(id, subscriber=subscriber).cancel(even_if_unknown=True)


def list_batches(
    app: BabelQueue, cursor: str = "", limit: int = 50
) -> tuple[list[BatchStatus], str | None]:
    """One page, the newest first, and the cursor of the next page if there may be one."""
    store = app.features.require("listing batches").store
    return records.page(store, cursor, check_count("limit", limit))


def batch_status(app: BabelQueue, id: str) -> BatchStatus:
    return app.batch_handle(id).status()


def cancel_batch(app: BabelQueue, id: str) -> bool:
    """Skips the waiting members, and asks the running ones to stop. False if it had ended."""
    return app.batch_handle(id).cancel()
