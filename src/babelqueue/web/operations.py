"""Runs actions off the request's thread, and keeps their questions and progress in a state store.

So any server process can show an operation or take its confirmation, and none is run twice.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.app import BabelQueue
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import BabelQueueError
from babelqueue.state.base import Delete, Key, Put, StateStore, StoreRefusedError
from babelqueue.state.codec import Codec
from babelqueue.state.registry import local_store
from babelqueue.web.formatting import visible, without_passwords
from babelqueue.web.requests import HttpError

log = logging.getLogger("babelqueue.web")

T = TypeVar("T")

_KEEP = 3600.0
_KEEP_QUESTION = 900.0
_SAVE_EVERY = 0.5
_MAX_RUNNING = 16
_MAX_UNSAVED = 100


class Operation(Struct, kw_only=True):
    id: str
    action: str
    user: str
    back: str
    """The page that it was started from."""
    title: str
    state: Literal["counting", "asking", "running", "done", "failed"] = "running"
    facts: list[tuple[str, str]] = []
    message: str = ""
    """While it asks, what would follow. At the end, what happened."""
    done: int = 0
    total: int | None = None
    updated_at: float = 0.0


OPERATIONS = Codec(Operation)


class Operations:
    def __init__(self, app: Callable[[], BabelQueue]) -> None:
        self._app = app
        self._reset()
        reset_after_fork(self._reset)

    def start(self, operation: Operation, work: Callable[[], None]) -> threading.Event:
        """`work` changes the operation as it goes. The event is set when it has returned."""
        ended, running = threading.Event(), self._running

        def run() -> None:
            try:
                work()
            except Exception as error:
                _fail(operation, error)
            operation.updated_at = time.time()
            ended.set()
            if operation.state != "asking":
                with suppress(BabelQueueError):
                    self._save(operation)
                    self._own.pop(operation.id, None)
            running.release()

        if not running.acquire(blocking=False):
            raise HttpError(503, "Too many actions are still running", "Nothing was changed.")
        operation.updated_at = time.time()
        self._own[operation.id] = operation
        for id in list(self._own)[:-_MAX_UNSAVED]:
            self._own.pop(id, None)
        threading.Thread(target=run, name="babelqueue-dashboard-action", daemon=True).start()
        return ended

    def own(self, id: str) -> Operation | None:
        """One that runs in this process, or whose end the store could not be told."""
        return self._own.get(id)

    def stored(self, id: str) -> Operation | None:
        return OPERATIONS.decode(self._on_store(lambda store: store.get([_key(id)]))[0])

    def advance(self, operation: Operation, count: int) -> None:
        operation.done += count
        if time.time() - operation.updated_at >= _SAVE_EVERY:
            with suppress(BabelQueueError):  # Only the display of its progress depends on this.
                self._save(operation)

    def ask(self, operation: Operation, plan: bytes) -> None:
        """Keep the plan until it is confirmed. Nobody sees the question before it is stored."""
        id, question = operation.id, OPERATIONS.encode(replace(operation, state="asking"))
        puts = [Put(_key(id), question, _KEEP_QUESTION), Put(_plan_key(id), plan, _KEEP_QUESTION)]
        self._on_store(lambda store: store.commit([puts]))
        self._own.pop(id, None)
        operation.state = "asking"

    def take_plan(self, id: str) -> tuple[Operation, bytes] | None:
        """Of all the callers in all processes, at most one gets it."""

        def take(store: StateStore) -> tuple[Operation, bytes] | None:
            record, plan = store.get([_key(id), _plan_key(id)])
            if not (plan and (operation := OPERATIONS.decode(record))):
                return None
            operation.state, operation.updated_at = "running", time.time()
            writes = (
                Delete(_plan_key(id), plan.version),
                Put(_key(id), OPERATIONS.encode(operation), _KEEP),
            )
            return (operation, plan.value) if store.commit([writes])[0].applied else None

        return self._on_store(take)

    def _save(self, operation: Operation) -> None:
        operation.updated_at = time.time()
        put = Put(_key(operation.id), OPERATIONS.encode(operation), _KEEP)
        self._on_store(lambda store: store.commit([[put]], durable=False))

    def _on_store(self, use: Callable[[StateStore], T]) -> T:
        """An app with no store that it may use shares a file among this machine's processes."""
        if store := self._app().features.optional_state():
            with suppress(StoreRefusedError):
                return use(store)
        return use(local_store())

    def _reset(self) -> None:
        self._own: dict[str, Operation] = {}
        self._running = threading.Semaphore(_MAX_RUNNING)


def new_operation_id() -> str:
    return secrets.token_hex(12)


def _fail(operation: Operation, error: Exception) -> None:
    if isinstance(error, BabelQueueError | HttpError):
        message = visible(without_passwords(str(error)))
    else:
        log.exception("the dashboard's action %s failed", operation.action)
        message = f"{type(error).__name__}; the server's log has details"
    operation.message, operation.state = message, "failed"


def _key(id: str) -> Key:
    return Key("dashboard", "operation", id)


def _plan_key(id: str) -> Key:
    return Key("dashboard", "plan", id)
