"""The shop's tables. The queue and the jobs' status are in the same database."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import event, make_url
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

URL = os.environ.get("BABELQUEUE_URL", "sqlite:///shop.db")
DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+psycopg"}

Sessions = async_sessionmaker[AsyncSession]


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    reference: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str]
    cents: Mapped[int]
    is_paid: Mapped[bool] = mapped_column(default=False)
    parcel: Mapped[str | None]


@asynccontextmanager
async def open_database() -> AsyncIterator[Sessions]:
    """The lifespan of both the web server and the worker."""
    url = make_url(URL)
    engine = create_async_engine(url.set(drivername=DRIVERS[url.drivername]))
    if url.drivername == "sqlite":
        event.listen(engine.sync_engine, "connect", leave_checkpoints_to_the_queue)
    try:
        yield async_sessionmaker(engine, expire_on_commit=False)
    finally:
        await engine.dispose()


def leave_checkpoints_to_the_queue(connection: Any, record: object) -> None:
    """Before SQLite 3.51.3, a checkpoint that races another write can corrupt the file."""
    connection.execute("PRAGMA wal_autocheckpoint = 0")


async def create_tables() -> None:
    async with open_database() as sessions, sessions.begin() as session:
        await (await session.connection()).run_sync(Base.metadata.create_all)


if __name__ == "__main__":
    asyncio.run(create_tables())
