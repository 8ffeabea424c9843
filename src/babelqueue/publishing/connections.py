"""Runs statements on whatever a caller passes as `connection`. It never commits or closes one.

A driver is looked up among the imported modules, since an object can only be from one of those.
"""

import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from babelqueue.core.threads import in_thread, long_calls
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.direct import Dialect, Execute, Procedure, Rows, Statement, Work

T = TypeVar("T")

Plan = Callable[[Dialect], Work[T]]
"""Gives the work, once the connection's dialect is known."""

_WHAT_WORKS = (
    "a connection of psycopg 3, sqlite3 or Django, or SQLAlchemy's Session, scoped_session or "
    "Connection; and for apublish and apublish_many also psycopg's AsyncConnection, a connection "
    "of asyncpg, or SQLAlchemy's AsyncSession, async_scoped_session or AsyncConnection"
)
_PARAMETER = re.compile(r"\$(\d+)")


class Connection:
    """A caller's connection or session."""

    def __init__(self, held: Any) -> None:
        self._held = held
        for module, name, runner, is_async in _KINDS:
            if isinstance(held, getattr(sys.modules.get(module), name, ())):
                self._runner, self._is_async = runner, is_async
                return
        if not is_djangos(held):
            raise ConfigurationError(f"connection= cannot be {_named(held)}; pass {_WHAT_WORKS}")
        self._runner, self._is_async = _on_django, False

    def require_plain(self) -> None:
        if self._is_async:
            raise ConfigurationError(
                f"connection= is {_named(self._held)}, which is async, so await apublish or "
                f"apublish_many; pass {_WHAT_WORKS}"
            )

    def run(self, plan: Plan[T]) -> T:
        self.require_plain()
        return cast(T, self._runner(self._held, plan))

    async def run_async(self, plan: Plan[T]) -> T:
        if self._is_async:
            return cast(T, await self._runner(self._held, plan))
        if self._runner is _on_django:
            from asgiref.sync import sync_to_async
            from django.db import connections

            # Django runs the queries of async code in a thread, which has its own connections.
            alias = self._held.alias
            return await sync_to_async(lambda: _on_django(connections[alias], plan))()
        # Not in a thread, which could still write after a cancelled caller has rolled back.
        return self.run(plan)


def is_djangos(held: object) -> bool:
    """Whether it is `django.db.connection`, or one of `django.db.connections`."""
    if not (db := sys.modules.get("django.db")):
        return False
    base = getattr(sys.modules.get("django.db.backends.base.base"), "BaseDatabaseWrapper", ())
    return held is db.connection or isinstance(held, base)


def _run(work: Work[T], execute: Execute, call: Callable[[Any], Any] = lambda step: step()) -> T:
    """Take each step of `work`. Its result or its error goes back into the generator."""
    resume: Callable[[Any], Any] = work.send
    result: Any = None
    while True:
        try:
            step = resume(result)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            if isinstance(step, Statement):
                result = execute(step)
            else:
                result = step.run(execute) if isinstance(step, Procedure) else call(step)
            resume = work.send
        except Exception as error:
            resume, result = work.throw, error


async def _run_async(work: Work[T], execute: Callable[[Statement], Awaitable[Rows]]) -> T:
    resume: Callable[[Any], Any] = work.send
    result: Any = None
    while True:
        try:
            step = resume(result)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            is_statement = isinstance(step, Statement)
            result = await (execute(step) if is_statement else in_thread(long_calls, step))
            resume = work.send
        except Exception as error:
            resume, result = work.throw, error


def _on_sqlite3(connection: Any, plan: Plan[T]) -> T:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        return _run(plan("sqlite"), lambda step: cursor.execute(step.sql, step.values).fetchall())


def _on_psycopg(connection: Any, plan: Plan[T]) -> T:
    from psycopg import RawCursor
    from psycopg.rows import tuple_row

    def execute(step: Statement) -> Rows:
        cursor.execute(step.sql, step.values)
        return cursor.fetchall() if step.returns_rows else ()

    with RawCursor(connection, row_factory=tuple_row) as cursor:
        return _run(plan("postgresql"), execute)


async def _on_async_psycopg(connection: Any, plan: Plan[T]) -> T:
    from psycopg import AsyncRawCursor
    from psycopg.rows import tuple_row

    async def execute(step: Statement) -> Rows:
        await cursor.execute(step.sql, step.values)
        return await cursor.fetchall() if step.returns_rows else ()

    async with AsyncRawCursor(connection, row_factory=tuple_row) as cursor:
        return await _run_async(plan("postgresql"), execute)


async def _on_asyncpg(connection: Any, plan: Plan[T]) -> T:
    return await _run_async(
        plan("postgresql"), lambda step: connection.fetch(step.sql, *step.values)
    )


def _on_sqlalchemy(held: Any, plan: Plan[T], *call: Callable[[Any], Any]) -> T:
    """Through SQLAlchemy and not the driver, since it begins a transaction only when it is used."""
    from sqlalchemy import Connection as Core
    from sqlalchemy.exc import UnboundExecutionError

    try:
        connection = held if isinstance(held, Core) else held.connection()
    except UnboundExecutionError:
        raise ConfigurationError(
            "the session has no single database; pass the connection of the one that you mean, "
            "as in session.connection(bind_arguments={'mapper': Order})"
        ) from None
    dialect = _dialect(connection.dialect.name)
    style = connection.dialect.paramstyle

    def execute(step: Statement) -> Rows:
        sql, values = step.sql, step.values
        if style in ("format", "pyformat"):
            sql, positions = _in_format_style(sql)
            values = [cast(Sequence[Any], values)[at] for at in positions]
        result = connection.exec_driver_sql(
            sql, values if isinstance(values, dict) else tuple(values)
        )
        return result.fetchall() if result.returns_rows else ()

    return _run(plan(dialect), execute, *call)


async def _on_async_sqlalchemy(held: Any, plan: Plan[T]) -> T:
    from sqlalchemy.util import await_only

    def call(step: Callable[[], Any]) -> Any:
        return await_only(in_thread(long_calls, step))

    return cast(T, await held.run_sync(_on_sqlalchemy, plan, call))


async def _on_async_scoped_session(scoped: Any, plan: Plan[T]) -> T:
    return await _on_async_sqlalchemy(scoped(), plan)


def _on_django(wrapper: Any, plan: Plan[T]) -> T:
    wrapper.validate_no_broken_transaction()
    if _dialect(wrapper.vendor) == "sqlite":
        wrapper.cursor().close()  # Connects, and checks that this thread may use the connection.
        with wrapper.wrap_database_errors:
            return _on_sqlite3(wrapper.connection, plan)
    with wrapper.cursor() as cursor:
        return _run(plan("postgresql"), partial(_in_django_cursor, cursor))


def _in_django_cursor(cursor: Any, step: Statement) -> Rows:
    sql, positions = _in_format_style(step.sql)
    cursor.execute(sql, [cast(Sequence[Any], step.values)[at] for at in positions])
    return cursor.fetchall() if step.returns_rows else ()


@lru_cache(maxsize=64)
def _in_format_style(sql: str) -> tuple[str, list[int]]:
    """The SQL with `%s` for each parameter, and which value each one takes."""
    positions = [int(number) - 1 for number in _PARAMETER.findall(sql)]
    return _PARAMETER.sub("%s", sql.replace("%", "%%")), positions


def _dialect(name: str) -> Dialect:
    if name not in ("postgresql", "sqlite"):
        raise ConfigurationError(f"connection= must be to PostgreSQL or SQLite, not {name}")
    return cast(Dialect, name)


def _named(held: object) -> str:
    kind = type(held)
    return f"a {kind.__module__.partition('.')[0]}.{kind.__name__}".replace("builtins.", "")


# A module, its class, what runs work on an instance, and whether that is async.
_KINDS: list[tuple[str, str, Callable[..., Any], bool]] = [
    ("psycopg", "Connection", _on_psycopg, False),
    ("psycopg", "AsyncConnection", _on_async_psycopg, True),
    ("asyncpg", "Connection", _on_asyncpg, True),  # A pool's proxy counts as an instance.
    ("sqlite3", "Connection", _on_sqlite3, False),
    ("sqlalchemy", "Connection", _on_sqlalchemy, False),
    ("sqlalchemy.orm", "Session", _on_sqlalchemy, False),
    ("sqlalchemy.orm", "scoped_session", _on_sqlalchemy, False),
    ("sqlalchemy.ext.asyncio", "AsyncSession", _on_async_sqlalchemy, True),
    ("sqlalchemy.ext.asyncio", "AsyncConnection", _on_async_sqlalchemy, True),
    ("sqlalchemy.ext.asyncio", "async_scoped_session", _on_async_scoped_session, True),
]
