"""`current_job()`: the message that is being handled, for the handler and whatever it calls."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from babelqueue.core.context import Call, current_call
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import ConfigurationError

if TYPE_CHECKING:
    from babelqueue.jobs.batches.batch import BatchHandle

_LONGEST_PROGRESS_MESSAGE = 1_000


class CurrentJob:
    """Outside a handler it is empty, so that a job can be called as a plain function."""

    __slots__ = ("_call",)

    def __init__(self, call: Call | None) -> None:
        self._call = call

    @property
    def id(self) -> str:
        return self.meta.get("id") or ""

    @property
    def urn(self) -> str:
        return self._call.envelope.job if self._call else ""

    @property
    def queue(self) -> str:
        return self._call.session.queue if self._call else ""

    @property
    def trace_id(self) -> str:
        return self._call.envelope.trace_id if self._call else ""

    @property
    def attempt(self) -> int:
        """From 1."""
        return self._call.envelope.attempts + 1 if self._call else 1

    @property
    def meta(self) -> dict[str, Any]:
        return self._call.envelope.meta if self._call else {}

    @property
    def headers(self) -> dict[str, str]:
        return dict(self._call.delivery.headers) if self._call else {}

    @property
    def resources(self) -> Any:
        """What the app's `lifespan` yielded."""
        return self._call.scope.resources if self._call else None

    @property
    def is_cancelled(self) -> bool:
        return bool(self._call and (run := self._call.delivery.run) and run.is_cancelled)

    @property
    def scheduled_at(self) -> datetime | None:
        """For a schedule's message, the time at which it was due."""
        due = self._extensions.get("scheduled_at")
        is_valid = type(due) is int and 0 <= due < 10**14
        return datetime.fromtimestamp(due / 1000, UTC) if is_valid and due is not None else None

    @property
    def batch(self) -> "BatchHandle | None":
        """The batch that it is a member of, or whose end it announces."""
        match self._extensions:
            case {"batch": [str(batch_id), *_]} | {"ended_batch": {"id": str(batch_id)}}:
                assert self._call
                handle: BatchHandle = self._call.scope.app.batch_handle(batch_id)
                return handle
        return None

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """For a tracked job's status. It only notes the values, so call it as often as you like."""
        if not (_is_number(done) and (total is None or _is_number(total))):
            raise ConfigurationError("progress takes finite numbers, as in progress(3, 10)")
        if self._call and (run := self._call.delivery.run):
            # As plain values, since the state thread cannot encode such types as NumPy's.
            text = bounded(str(message), _LONGEST_PROGRESS_MESSAGE) if message else ""
            run.progress = float(done), None if total is None else float(total), text

    def __repr__(self) -> str:
        return f"<CurrentJob {self.id!r} ({self.urn!r})>"

    @property
    def _extensions(self) -> Mapping[str, Any]:
        return (self._call and self._call.delivery.extensions) or {}


def current_job() -> CurrentJob:
    return CurrentJob(current_call.get())


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
