"""A tracked job's record in the state store, and the status that users see of it."""

import logging
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.runs import ENDED, State
from babelqueue.jobs.store import JobStore
from babelqueue.state.base import MAX_TTL, Key
from babelqueue.state.codec import Codec

log = logging.getLogger("babelqueue.jobs")

KEEP_CANCELLATION = 30 * 24 * 3600
"""A cancellation must outlast its message's wait, however soon other records expire."""
_EXPIRY_GRACE = 1.0
"""A job that started just before its ttl ended needs a moment to say so."""
_CLEAR, _ENCRYPTED = b"c", b"e"
_ENCRYPTED_TEXT = "(encrypted)"


class JobRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    """Add new fields at the end, with defaults. Times are Unix seconds by the store's clock."""

    state: State
    created_at: int
    """The envelope's, in milliseconds. It tells apart two messages that have the same id."""
    urn: str
    queue: str
    attempts: int = 0
    holder: int = 0
    checksum: int = 0
    """Of the body that succeeded."""
    started_at: float = 0.0
    finished_at: float = 0.0
    result: bytes | None = None
    error: bytes | None = None
    progress: bytes | None = None
    lapses: int = 0
    alive_until: float = 0.0
    """While it runs, its worker keeps moving this forward."""
    is_at_most_once: bool = False
    is_cancel_requested: bool = False
    due_at: float = 0.0
    expires_at: float = 0.0

    def is_of(self, urn: str) -> bool:
        """An empty URN, on either side, matches any."""
        return urn == self.urn or not (urn and self.urn)


RECORDS = Codec(JobRecord)


class Progress(Struct, frozen=True):
    done: float
    total: float | None = None
    message: str = ""


class JobStatus(Struct, frozen=True):
    id: str
    state: State
    urn: str = ""
    queue: str = ""
    attempts: int = 0
    """The number of the latest attempt, or 0 before the first."""
    progress: Progress | None = None
    error: str | None = None
    """Why the latest run failed, or why the job has no result."""
    enqueued_at: datetime | None = None
    started_at: datetime | None = None
    """Of the latest run."""
    finished_at: datetime | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    def __repr__(self) -> str:
        return f"<JobStatus {self.id!r}: {self.state}>"


def job_key(message_id: str, subscriber: object = None) -> Key:
    """The copies for subscribers share an id, and each has a record of its own."""
    return Key("job", f"{message_id} for {subscriber}" if subscriber else message_id)


def ttl_of(job: JobRecord, keep: float, now: float) -> float:
    """For the record of a job whose message is still in the broker."""
    least = max(keep, KEEP_CANCELLATION) if job.is_cancel_requested else keep
    return min(least + max(job.due_at - now, 0), MAX_TTL)


def seal(store: JobStore, clear: bytes) -> bytes:
    """For whatever a handler produced, which may hold decrypted fields."""
    if store.cipher is None:
        return _CLEAR + clear
    try:
        encrypted: bytes = store.cipher.encrypt(clear).encode()
    except Exception as error:
        log.error("a job's result or error could not be encrypted: %s", type(error).__name__)
        encrypted = b""
    return _ENCRYPTED + encrypted


def unseal(store: JobStore, sealed: bytes) -> bytes | None:
    """None if this app cannot decrypt it."""
    if sealed.startswith(_CLEAR):
        return sealed[1:]
    try:
        clear: bytes = store.cipher.decrypt(sealed[1:].decode())
    except Exception:
        return None
    return clear


def effective_state(store: JobStore, job: JobRecord) -> tuple[State, str]:
    """With the reason, where time has changed the state and nobody was there to write that."""
    if job.state == "running" and store.now() > job.alive_until:
        if job.is_cancel_requested:
            return "cancelled", ""
        why = "its worker died or stalled"
        return "failed" if job.is_at_most_once else "retrying", why
    is_waiting = job.state in ("queued", "retrying")
    if is_waiting and job.expires_at and store.now() > job.expires_at + _EXPIRY_GRACE:
        return "failed", "its ttl ended before it could run"
    return job.state, ""


def status_of(store: JobStore, message_id: str, job: JobRecord | None) -> JobStatus:
    if job is None or job.state == "unknown":
        return JobStatus(message_id, "unknown")
    state, why = effective_state(store, job)
    return JobStatus(
        message_id,
        state,
        job.urn,
        job.queue,
        job.attempts,
        _progress_of(store, job.progress),
        why or error_of(store, job),
        time_of(job.created_at / 1000),
        time_of(job.started_at),
        time_of(job.finished_at),
    )


def error_of(store: JobStore, job: JobRecord) -> str | None:
    if job.error is None:
        return None
    return _ENCRYPTED_TEXT if (text := unseal(store, job.error)) is None else text.decode()


def sealed_text(store: JobStore, text: str) -> bytes | None:
    return seal(store, well_formed(text).encode()) if text else None


def sealed_progress(store: JobStore, progress: Any) -> bytes | None:
    return seal(store, msgspec.json.encode(Progress(*progress))) if progress else None


def time_of(seconds: float) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except (OverflowError, ValueError, OSError):  # Another producer's `created_at` may be anything.
        return None


def warn_unrecorded(what: str, error: BabelQueueError) -> None:
    log.warning("the broker has the messages, but %s: %s", what, error)


def _progress_of(store: JobStore, sealed: bytes | None) -> Progress | None:
    clear = sealed and unseal(store, sealed)
    return msgspec.json.decode(clear, type=Progress) if clear else None
