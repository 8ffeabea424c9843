"""`JobHandle`: one published job, from any process."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Generic, Protocol, TypeVar, cast

from babelqueue.core.threads import in_thread, short_calls
from babelqueue.exceptions import (
    JobCancelled,
    JobFailed,
    MessageNotFoundError,
    ResultUnavailable,
    seconds,
)
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking import cancelling
from babelqueue.jobs.tracking.records import (
    RECORDS,
    JobRecord,
    JobStatus,
    effective_state,
    error_of,
    job_key,
    status_of,
    unseal,
)
from babelqueue.jobs.tracking.results import Decode
from babelqueue.jobs.tracking.waiters import Waiters

R_co = TypeVar("R_co", covariant=True)

Timeout = float | timedelta | None

_LAST_READ = 2.0
"""After its timeout, `result` waits this long for the store to say what state the job is in."""


class Tracking(Protocol):
    store: JobStore
    waiters: Waiters

    def result_decoder(self, urn: str) -> Decode: ...


class JobHandle(Generic[R_co]):
    __slots__ = ("_is_published", "_subscriber", "_tracking", "_urn", "id")

    def __init__(
        self,
        message_id: str,
        tracking: Callable[[], Tracking],
        subscriber: str | None = None,
        urn: str = "",
        is_published: bool = False,
    ) -> None:
        """With `urn`, other jobs are unknown to it. `is_published` means that the id is genuine."""
        self._urn = urn
        self._is_published = is_published
        self.id = message_id
        self._tracking = tracking
        self._subscriber = subscriber

    def status(self) -> JobStatus:
        job = self._read()
        own = job if job and job.is_of(self._urn) else None
        return status_of(self._tracking().store, self.id, own)

    def result(self, timeout: Timeout = None) -> R_co:
        """What the handler returned. Raises `JobFailed`, `JobCancelled` or `TimeoutError`."""
        if (limit := _seconds(timeout)) == 0:
            return self._outcome_by(limit, self._read())
        for to_end, wait in ((True, limit), (False, _LAST_READ)):
            with self._waiting(to_end) as read, suppress(TimeoutError):
                job = read.result(wait)
                break
        else:
            raise self._store_is_away()
        return self._outcome_by(limit, job)

    def cancel(self, *, even_if_unknown: bool = False) -> bool:
        """False if it has succeeded or failed, or is unknown. A running job is asked to stop.

        With `even_if_unknown`, or for a handle from `enqueue`, the request waits for the message.
        """
        store, key = self._tracking().store, job_key(self.id, self._subscriber)
        return cancelling.cancel(store, key, self._urn, even_if_unknown or self._is_published)

    async def astatus(self) -> JobStatus:
        return await in_thread(short_calls, self.status)

    async def aresult(self, timeout: Timeout = None) -> R_co:
        import asyncio

        if (limit := _seconds(timeout)) == 0:
            return await in_thread(short_calls, self.result, 0)
        for to_end, wait in ((True, limit), (False, _LAST_READ)):
            with self._waiting(to_end) as read, suppress(TimeoutError):
                job = await asyncio.wait_for(asyncio.wrap_future(read), wait)
                break
        else:
            raise self._store_is_away()
        return self._outcome_by(limit, job)

    async def acancel(self, *, even_if_unknown: bool = False) -> bool:
        return await in_thread(short_calls, lambda: self.cancel(even_if_unknown=even_if_unknown))

    def __repr__(self) -> str:
        return f"<JobHandle {self.id!r}>"

    def _waiting(self, to_end: bool) -> AbstractContextManager[Future[JobRecord | None]]:
        return self._tracking().waiters.waiting_for(job_key(self.id, self._subscriber), to_end)

    def _read(self) -> JobRecord | None:
        (record,) = self._tracking().store.state.get([job_key(self.id, self._subscriber)])
        return RECORDS.decode(record)

    def _store_is_away(self) -> TimeoutError:
        why = self._tracking().waiters.error or "it does not answer"
        return TimeoutError(f"the state store cannot say whether job {self.id!r} has ended: {why}")

    def _outcome_by(self, limit: float | None, job: JobRecord | None) -> R_co:
        if job and not job.is_of(self._urn):
            raise MessageNotFoundError(f"{self._urn!r} has no job with the id {self.id!r}")
        if job and self._tracking().waiters.has_ended(job):
            return self._outcome(job)
        state = effective_state(self._tracking().store, job)[0] if job else "unknown"
        hint = "; it is not tracked, has expired, or has yet to run" * (state == "unknown")
        raise TimeoutError(f"job {self.id!r} is still {state} after {limit:g} s{hint}")

    def _outcome(self, job: JobRecord) -> R_co:
        tracking = self._tracking()
        state, why = effective_state(tracking.store, job)
        why = why or error_of(tracking.store, job) or ""
        if state == "cancelled":
            raise JobCancelled(f"job {self.id!r} was cancelled" + (why and f": {why}"))
        if state != "succeeded":
            raise JobFailed(f"job {self.id!r} failed: {why}")
        if why:
            raise self._no_result(why)
        written = b"null" if job.result is None else unseal(tracking.store, job.result)
        if written is None:
            raise self._no_result("it is encrypted, and this app has no key for it")
        try:
            decode = tracking.result_decoder(job.urn)
        except TypeError as error:
            raise self._no_result(f"the handler's return type cannot be used: {error}") from None
        try:
            return cast(R_co, decode(written))
        except (ValueError, TypeError) as error:
            why = f"it does not fit the handler's return type ({type(error).__name__})"
        raise self._no_result(why)  # Outside the `except`, since that error may quote the result.

    def _no_result(self, why: str) -> ResultUnavailable:
        return ResultUnavailable(f"job {self.id!r} succeeded, but has no result: {why}")


def _seconds(timeout: Timeout) -> float | None:
    return None if timeout is None else seconds("timeout", timeout)
