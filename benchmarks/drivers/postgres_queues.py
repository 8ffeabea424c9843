"""Other queues on PostgreSQL, each on uvloop and set up for its highest rate."""

import asyncio
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks.drivers.base import ENVELOPE_OVERHEAD, Data, Driver, Handler

PGQUEUER_BATCH = 500
AWA_WORKERS = 256
PROCRASTINATE_CONCURRENCY = 10


class _OnLoop(Driver):
    """The first driver on a database creates the library's tables."""

    is_async = True
    padding = ENVELOPE_OVERHEAD
    table: str
    """One of its tables, by which to tell that they exist."""

    @abstractmethod
    async def open(self, is_new: bool) -> None: ...

    @abstractmethod
    async def send(self, data: Data) -> None: ...

    @abstractmethod
    async def send_all(self, payloads: Iterable[Data]) -> None: ...

    @abstractmethod
    async def work(self) -> None: ...

    def connect(self) -> None:
        import psycopg
        import uvloop

        with psycopg.connect(self.url) as connection:
            (found,) = connection.execute("SELECT to_regclass(%s)", [self.table]).fetchone()
        self.run = uvloop.new_event_loop().run_until_complete
        self.run(self.open(is_new=found is None))

    def publish_each(self, payloads: Iterable[Data]) -> None:
        async def one_by_one() -> None:
            for data in payloads:
                await self.send(data)

        self.run(one_by_one())

    def publish_many(self, payloads: Iterable[Data]) -> None:
        self.run(self.send_all(payloads))

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.left, self.handler = count, handler
        self.run(self.work())


class PgQueuer(_OnLoop):
    table = "pgqueuer"

    async def open(self, is_new: bool) -> None:
        import asyncpg
        import orjson
        from pgqueuer import AsyncpgDriver, Queries

        self.json = orjson
        self.queries = Queries(AsyncpgDriver(await asyncpg.connect(self.url)))
        if is_new:
            await self.queries.install()

    async def send(self, data: Data) -> None:
        await self.queries.enqueue(self.queue, self.json.dumps(data))

    async def send_all(self, payloads: Iterable[Data], priority: int = 0) -> None:
        bodies = list(map(self.json.dumps, payloads))
        await self.queries.enqueue([self.queue] * len(bodies), bodies, [priority] * len(bodies))

    def publish_at_priority(self, payloads: Iterable[Data], priority: int) -> None:
        self.run(self.send_all(payloads, priority))

    async def work(self) -> None:
        from pgqueuer import QueueManager
        from pgqueuer.types import QueueExecutionMode

        manager = QueueManager(self.queries)

        @manager.entrypoint(self.queue)
        async def order(job: Any) -> None:
            await self.handler(self.json.loads(job.payload), None)

        await manager.run(batch_size=PGQUEUER_BATCH, mode=QueueExecutionMode.drain)


@dataclass
class Order:
    n: int
    customer: str
    total: float
    note: str


class Awa(_OnLoop):
    table = "awa.schema_version"

    async def open(self, is_new: bool) -> None:
        from awa import AsyncClient

        self.client = AsyncClient(self.url)
        if is_new:
            await self.client.migrate()
            await self.client.install_queue_storage()

    async def send(self, data: Data) -> None:
        await self.client.insert(Order(**data), queue=self.queue)

    async def send_all(self, payloads: Iterable[Data]) -> None:
        await self.client.enqueue_many_copy([Order(**data) for data in payloads], queue=self.queue)

    async def work(self) -> None:
        done = asyncio.Event()

        @self.client.task(Order, queue=self.queue)
        async def order(job: Any) -> None:
            await self.handler(vars(job.args), None)
            self.left -= 1
            if not self.left:
                done.set()

        await self.client.start([(self.queue, AWA_WORKERS)])
        await done.wait()
        await self.client.shutdown()


class Procrastinate(_OnLoop):
    table = "procrastinate_jobs"

    async def open(self, is_new: bool) -> None:
        from procrastinate import App, PsycopgConnector

        connector = PsycopgConnector(conninfo=self.url, max_size=PROCRASTINATE_CONCURRENCY)
        self.app = App(connector=connector)
        await self.app.open_async()
        if is_new:
            await self.app.schema_manager.apply_schema_async()

        @self.app.task(name="order", queue=self.queue)
        async def order(**data: Any) -> None:
            await self.handler(data, None)

        self.task = order

    async def send(self, data: Data) -> None:
        await self.task.defer_async(**data)

    async def send_all(self, payloads: Iterable[Data]) -> None:
        await self.task.batch_defer_async(*payloads)

    async def work(self) -> None:
        await self.app.run_worker_async(wait=False, concurrency=PROCRASTINATE_CONCURRENCY)
