"""Retries for any function, with a count of attempts that survives a restart."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import timedelta
from sqlite3 import Connection
from typing import Any, NoReturn, TypeVar, cast

import msgspec
import tenacity
from msgspec import Struct
from msgspec.structs import astuple
from tenacity import RetryCallState

from babelqueue.core.cleartext import digest, safe_error, safe_key
from babelqueue.core.closing import Closeable
from babelqueue.core.context import current_call
from babelqueue.core.signatures import is_async
from babelqueue.core.threads import in_thread, short_calls
from babelqueue.core.validation import check_count
from babelqueue.envelope.records import text_of
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import BabelQueueError, ConfigurationError, seconds
from babelqueue.state.base import MAX_TTL, Delete, Key, Put, Record
from babelqueue.state.registry import backend_of, store_for
from babelqueue.state.sqlite import Row, SqliteState, UnversionedTable

F = TypeVar("F", bound=Callable[..., Any])

_COLLECTION = "retries"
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


class RetryStore(Closeable):
    """Attempts by key. `url` is that of a state store, and may be the queue's own."""

    def __init__(self, url: str = "sqlite://") -> None:
        is_sqlite = backend_of(url) == "sqlite"
        self._state = SqliteState.from_url(url, _RetriesTable()) if is_sqlite else store_for(url)

    def get(self, key: str) -> RetryRecord | None:
        plain, digested = self._state.get([_key(key), _key(digest(key))])
        return _decode(plain or digested)

    def reset(self, key: str) -> None:
        self._state.commit([[Delete(_key(name)) for name in (key, digest(key)) if name]])

    def prune(self, older_than: float | timedelta) -> int:
        """Delete the records that have not changed for that long, and say how many."""
        before = self._state.now() - seconds("older_than", older_than)
        pruned = 0
        cursor: str | None = ""
        while cursor is not None:
            page = self._state.scan(_COLLECTION, _COLLECTION, cursor, 1000)
            deletes = [
                [Delete(_key(name), stored.version)]
                for name, stored in page.records.items()
                if (record := _decode(stored)) and record.updated_at <= before
            ]
            pruned += sum(outcome.applied for outcome in self._state.commit(deletes))
            cursor = page.cursor
        return pruned

    def close(self) -> None:
        self._state.close()

    def _take_attempt(self, key: str, max_attempts: int) -> RetryRecord:
        def take(found: Record | None) -> Put | None:
            old = _decode(found) or RetryRecord(0, False, None, 0)
            if old.exhausted:
                return None
            is_spent = old.attempts >= max_attempts
            return self._put(key, old.attempts + (not is_spent), is_spent, old.last_error)

        record = _decode(self._state.update(_key(key), take).records[0])
        assert record is not None
        return record

    def _note_failure(self, key: str, why: str, max_attempts: int) -> None:
        def note(found: Record | None) -> Put | None:
            if not (old := _decode(found)):
                return None
            return self._put(key, old.attempts, old.exhausted or old.attempts >= max_attempts, why)

        self._state.update(_key(key), note)

    def _put(self, key: str, attempts: int, exhausted: bool, last_error: str | None) -> Put:
        record = RetryRecord(attempts, exhausted, last_error, self._state.now())
        # An exhausted key must stay so until it is reset or pruned.
        return Put(_key(key), msgspec.json.encode(record), MAX_TTL)


class _RetriesTable(UnversionedTable):
    """Every release shares this table. A row's value has a time, so it serves as the version."""

    def value_of(self, db: Connection, name: str, now: float) -> bytes | None:
        query = "SELECT attempts, exhausted, last_error, updated_at FROM retries WHERE key = ?"
        row = db.execute(query, (name,)).fetchone()
        return msgspec.json.encode(RetryRecord(row[0], bool(row[1]), *row[2:])) if row else None

    def write(self, db: Connection, rows: Sequence[Row]) -> None:
        db.executemany(
            "REPLACE INTO retries (key, attempts, exhausted, last_error, updated_at)"
            " VALUES (?, ?, ?, ?, ?)",
            [
                (key.name, *astuple(msgspec.json.decode(record.value, type=RetryRecord)))
                for key, record, _ in rows
            ],
        )

    def delete(self, db: Connection, keys: Sequence[Key]) -> None:
        db.executemany("DELETE FROM retries WHERE key = ?", [(key.name,) for key in keys])

    def names(self, db: Connection, after: Key, limit: int) -> Iterable[tuple[str]]:
        query = "SELECT key FROM retries WHERE key > ? ORDER BY key LIMIT ?"
        return db.execute(query, (after.name, limit))

    def sweep(self, db: Connection, now: float, limit: int) -> int:
        return 0


def _key(name: str) -> Key:
    """All in one partition, so that `prune` can list them."""
    return Key(_COLLECTION, name, _COLLECTION)


def _decode(stored: Record | None) -> RetryRecord | None:
    return msgspec.json.decode(stored.value, type=RetryRecord) if stored else None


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
