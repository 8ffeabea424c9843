"""Retries for any function, with a count of attempts that survives a restart."""

import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from sqlite3 import Connection
from typing import Any, NoReturn, Self, TypeVar, cast

import tenacity
from msgspec import Struct
from tenacity import RetryCallState

from babelqueue.backends.sqlite.options import Options
from babelqueue.core.cleartext import digest, safe_error, safe_key
from babelqueue.core.context import current_call
from babelqueue.core.signatures import is_async
from babelqueue.core.threads import in_thread, short_calls
from babelqueue.core.validation import check_count
from babelqueue.envelope.records import text_of
from babelqueue.envelope.text import bounded, well_formed
from babelqueue.exceptions import BabelQueueError, ConfigurationError, seconds

F = TypeVar("F", bound=Callable[..., Any])

_ANY_EXCEPTION = tenacity.retry_if_exception_type()


class RetriesExhausted(BabelQueueError):
    """The key has no attempts left, and the function will not run for it until it is reset."""

    def __init__(self, message: str, key: str = "", attempts: int = 0) -> None:
        super().__init__(message)
        self.key = key
        self.attempts = attempts


class RetryRecord(Struct, frozen=True):
    attempts: int
    exhausted: bool
    last_error: str | None
    updated_at: float


class RetryStore:
    """Attempts by key. `url` is that of an embedded queue, whose file it may share."""

    def __init__(self, url: str = "sqlite://") -> None:
        self._database = Options(url).database()

    def get(self, key: str) -> RetryRecord | None:
        return self._database.run(lambda db: _record(db, key) or _record(db, digest(key)))

    def reset(self, key: str) -> None:
        self._change("DELETE FROM retries WHERE key IN (?, ?)", well_formed(key), digest(key))

    def prune(self, older_than: float | timedelta) -> int:
        """Delete the records that have not changed for that long, and say how many."""
        before = time.time() - seconds("older_than", older_than)
        return self._change("DELETE FROM retries WHERE updated_at <= ?", before)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_attempt(self, key: str, max_attempts: int) -> RetryRecord:
        def take(db: Connection) -> RetryRecord:
            old = _record(db, key) or RetryRecord(0, False, None, 0)
            if old.exhausted:
                return old
            is_spent = old.attempts >= max_attempts
            row = old.attempts + (not is_spent), is_spent, old.last_error, time.time()
            db.execute(
                "REPLACE INTO retries (key, attempts, exhausted, last_error, updated_at)"
                " VALUES (?, ?, ?, ?, ?)",
                (well_formed(key), *row),
            )
            return RetryRecord(*row)

        return self._database.write(take)

    def _note_failure(self, key: str, why: str, max_attempts: int) -> None:
        statement = (
            "UPDATE retries SET last_error = ?, exhausted = exhausted OR attempts >= ?,"
            " updated_at = ? WHERE key = ?"
        )
        self._change(statement, why, max_attempts, time.time(), well_formed(key))

    def _change(self, statement: str, *values: object) -> int:
        return self._database.write(lambda db: db.execute(statement, values).rowcount)


def _record(db: Connection, key: str) -> RetryRecord | None:
    query = "SELECT attempts, exhausted, last_error, updated_at FROM retries WHERE key = ?"
    row = db.execute(query, (well_formed(key),)).fetchone()
    return RetryRecord(row[0], bool(row[1]), row[2], row[3]) if row else None


class _Budget(Struct):
    """One key's attempts, as tenacity's callbacks."""

    store: RetryStore
    key: str
    stored_key: str
    max_attempts: int
    should_retry: Callable[[RetryCallState], bool]

    def before(self, state: RetryCallState) -> None:
        # Counted first, so that an attempt which kills the process counts too.
        record = self.store._take_attempt(self.stored_key, self.max_attempts)
        state.attempt_number = record.attempts
        if record.exhausted:
            self.give_up(state)

    def retry(self, state: RetryCallState) -> bool:
        assert state.outcome is not None
        error = state.outcome.exception()
        if error is None and inspect.iscoroutine(result := state.outcome.result()):
            result.close()
            raise ConfigurationError("the function returned a coroutine; make it an `async def`")
        again = self.should_retry(state)
        if error is None and not again:
            self.store.reset(self.key)
        else:
            shown = None if error is None else safe_error(error, current_call.get())
            why = "its result was refused" if shown is None else text_of(shown)
            self.store._note_failure(self.stored_key, why, self.max_attempts)
        return again

    def give_up(self, state: RetryCallState) -> NoReturn:
        raise RetriesExhausted(
            f"key {bounded(self.key, 100)!r} has used its {state.attempt_number} attempts; "
            "to try again, call the store's `reset` with it",
            self.key,
            state.attempt_number,
        ) from (state.outcome.exception() if state.outcome else None)


def durable_retry(
    *,
    key: str | Callable[..., str],
    store: RetryStore | None = None,
    max_attempts: int = 3,
    wait: float | timedelta | Callable[[RetryCallState], float] = 0,
    retry: Callable[[RetryCallState], bool] = _ANY_EXCEPTION,
) -> Callable[[F], F]:
    """Retry a plain or async function, up to `max_attempts` for each key over all processes.

    `key` is text, or a function of the same arguments. `wait` and `retry` take tenacity's
    strategies. The default store is the file babelqueue.db in the working folder.
    """
    if not callable(key):
        _check_key(key)
    if not isinstance(store, RetryStore | None):
        raise ConfigurationError('store must be a RetryStore, such as RetryStore("memory://")')
    if not callable(retry) or isinstance(retry, type) or is_async(retry):
        raise ConfigurationError("retry must be a plain strategy, like retry_if_exception_type()")
    records = store or RetryStore()
    stop = tenacity.stop_after_attempt(check_count("max_attempts", max_attempts))
    pause = wait if callable(wait) else tenacity.wait_fixed(seconds("wait", wait))

    def options(args: Any, kwargs: Any, adapt: Callable[[Any], Any]) -> dict[str, Any]:
        name = _check_key(key(*args, **kwargs)) if callable(key) else key
        budget = _Budget(
            records, name, safe_key(name) if callable(key) else name, max_attempts, retry
        )
        return {
            "stop": stop,
            "wait": pause,
            "before": adapt(budget.before),
            "retry": adapt(budget.retry),
            "retry_error_callback": budget.give_up,
        }

    def decorate(function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError("a generator cannot be retried: calling it runs nothing")

        def plain(*args: Any, **kwargs: Any) -> Any:
            retrying = tenacity.Retrying(**options(args, kwargs, lambda callback: callback))
            return retrying(functools.partial(function, *args, **kwargs))

        async def on_loop(*args: Any, **kwargs: Any) -> Any:
            async def attempt() -> Any:
                return await function(*args, **kwargs)

            return await tenacity.AsyncRetrying(**options(args, kwargs, _in_thread))(attempt)

        return cast(F, functools.wraps(function)(on_loop if is_async(function) else plain))

    return decorate


def _in_thread(callback: Callable[[RetryCallState], Any]) -> Callable[..., Awaitable[Any]]:
    async def call(state: RetryCallState) -> Any:
        return await in_thread(short_calls, callback, state)

    return call


def _check_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise ConfigurationError("a retry key must be text, and not empty")
    return key
