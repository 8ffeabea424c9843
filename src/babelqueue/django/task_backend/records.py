"""What a `TaskResult` needs beyond a tracked job's status: the arguments, and each run.

The publisher and the worker write under different keys, so neither can overwrite the other.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import seal, unseal
from babelqueue.state.base import MAX_TTL, Key, Put, Record

_MARGIN = 60.0
"""These records outlive the job's own, which is written a moment later."""
_UNFINISHED = 30 * 24 * 3600.0
"""How long a run, or the wait for a retry, may take before its history is forgotten."""


class TaskCall(Struct, omit_defaults=True):
    """The `data` of a task's message."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    backend: str = "default"
    priority: int = 0
    run_after: datetime | None = None


class History(Struct, omit_defaults=True):
    call: TaskCall
    starts: list[tuple[str, float]] = []
    """Each run's worker, and its time."""
    errors: list[tuple[str, str]] = []
    """The path of each exception's class, and its traceback."""
    has_failed: bool = False
    """Whether the last of the errors ended the task."""


def save_calls(store: JobStore, calls: Iterable[tuple[str, TaskCall, float]]) -> None:
    """Each comes with its message's id and delay."""
    writes = [_put(store, _call_key(id), History(call), delay) for id, call, delay in calls]
    store.state.commit([[write] for write in writes], durable=False)


def read_history(store: JobStore, message_id: str) -> History | None:
    of_runs, of_call = store.state.get([_runs_key(message_id), _call_key(message_id)])
    return _decode(store, of_runs or of_call)


class StoredHistory:
    """For one run of a task."""

    def __init__(self, store: JobStore, message_id: str, call: TaskCall) -> None:
        self._store = store
        self._key = _runs_key(message_id)
        self._call = call
        self._record: Record | None = None

    def update(self, change: Callable[[History], None], *, is_finished: bool) -> History:
        history = History(self._call)

        def decide(found: Record | None) -> Put:
            nonlocal history
            history = _decode(self._store, found) or History(self._call)
            change(history)
            return _put(self._store, self._key, history, 0 if is_finished else _UNFINISHED)

        outcome = self._store.state.update(self._key, decide, guess=self._record, durable=False)
        (self._record,) = outcome.records
        return history


def _call_key(message_id: str) -> Key:
    return Key("task_call", message_id)


def _runs_key(message_id: str) -> Key:
    return Key("task_runs", message_id)


def _put(store: JobStore, key: Key, history: History, wait: float) -> Put:
    ttl = min(store.keep + wait + _MARGIN, MAX_TTL)
    return Put(key, seal(store, msgspec.json.encode(history)), ttl)


def _decode(store: JobStore, record: Record | None) -> History | None:
    clear = unseal(store, record.value) if record else None
    return msgspec.json.decode(clear, type=History) if clear else None
