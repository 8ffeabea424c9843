"""Each kind of object that `connection=` takes, behind one async interface."""

import inspect
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing

import asyncpg
import psycopg
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as async_orm

_SQLALCHEMY = ["connection", "session", "scoped"]
KINDS = [
    "sqlite/sqlite3",
    *(f"sqlite/pysqlite/{each}" for each in _SQLALCHEMY),
    *(f"sqlite/aiosqlite/async-{each}" for each in _SQLALCHEMY),
    *(f"postgresql/{each}" for each in ("psycopg", "async-psycopg", "asyncpg", "asyncpg-pool")),
    *(f"postgresql/psycopg/{each}" for each in _SQLALCHEMY),
    *(f"postgresql/asyncpg/async-{each}" for each in _SQLALCHEMY),
    "postgresql/psycopg/async-session",
]


async def _finished(result):
    return await result if inspect.isawaitable(result) else result


class Held:
    """Always inside a transaction, which its driver may begin only at the first statement."""

    def __init__(self, kind, connection):
        self.connection = connection
        self.is_async = "async" in kind
        self._is_sqlalchemy = kind.count("/") == 2
        self._is_asyncpg = "asyncpg" in kind and not self._is_sqlalchemy

    async def execute(self, sql):
        await _finished(
            self.connection.execute(sqlalchemy.text(sql) if self._is_sqlalchemy else sql)
        )

    async def end(self, how):
        if self._is_asyncpg:
            await self.execute(f"{how}; BEGIN")
        else:
            await _finished(getattr(self.connection, how)())

    async def publish(self, app, *arguments, **options):
        publish = app.apublish if self.is_async else app.publish
        return await _finished(publish(*arguments, connection=self.connection, **options))

    async def publish_many(self, app, *arguments, **options):
        publish = app.apublish_many if self.is_async else app.publish_many
        return await _finished(publish(*arguments, connection=self.connection, **options))


@asynccontextmanager
async def hold(kind, url):
    async with AsyncExitStack() as stack:
        _, driver, *shape = kind.split("/")
        if shape:
            url = url.replace("://", f"+{driver}://", 1)
            yield Held(kind, await _sqlalchemy(stack, url, shape[0]))
        else:
            yield Held(kind, await _driver(stack, url, driver))


async def _driver(stack, url, driver):
    if driver == "sqlite3":
        connection = stack.enter_context(closing(sqlite3.connect(url.removeprefix("sqlite:///"))))
        connection.row_factory = lambda cursor, row: {"row": row}
        return connection
    if driver == "psycopg":
        return stack.enter_context(closing(psycopg.connect(url, row_factory=dict_row)))
    if driver == "async-psycopg":
        connection = await psycopg.AsyncConnection.connect(url, row_factory=dict_row)
        stack.push_async_callback(connection.close)
        return connection
    if driver == "asyncpg":
        connection = await asyncpg.connect(url)
        stack.push_async_callback(connection.close)
    else:
        pool = await stack.enter_async_context(asyncpg.create_pool(url, min_size=1))
        connection = await stack.enter_async_context(pool.acquire())
    await connection.execute("BEGIN")
    stack.push_async_callback(connection.execute, "ROLLBACK")
    return connection


async def _sqlalchemy(stack, url, shape):
    is_async = shape.startswith("async")
    engine = (async_orm.create_async_engine if is_async else sqlalchemy.create_engine)(url)
    stack.push_async_callback(lambda: _finished(engine.dispose()))
    held = await {
        "connection": lambda: _finished(engine.connect()),
        "session": lambda: _finished(orm.Session(engine)),
        "scoped": lambda: _finished(orm.scoped_session(orm.sessionmaker(engine))),
        "async-connection": lambda: engine.connect(),
        "async-session": lambda: _finished(async_orm.AsyncSession(engine)),
        "async-scoped": lambda: _finished(
            async_orm.async_scoped_session(async_orm.async_sessionmaker(engine), lambda: 0)
        ),
    }[shape]()
    stack.push_async_callback(lambda: _finished(held.close()))
    return held
