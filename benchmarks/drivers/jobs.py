"""Jobs that use the state store: ours, and BullMQ's, which keeps a state and result for each."""

import asyncio
import itertools
from collections.abc import Iterable
from typing import Any

from benchmarks.drivers.base import ENVELOPE_OVERHEAD, URN, Data, Driver, Handler
from benchmarks.drivers.sdks import Ours

BULLMQ_CONCURRENCY = 100
BULLMQ_BATCH = 1_000
UNREACHED = 10**6


class Tracked(Ours):
    """Each job returns a small result."""

    def options(self) -> dict[str, Any]:
        return {"track": True}

    def connect(self) -> None:
        super().connect()

        def plain(data: Data, meta: Any) -> Data:
            self.handler(data, meta)
            return {"n": data["n"]}

        async def on_loop(data: Data, meta: Any) -> Data:
            await self.handler(data, meta)
            return {"n": data["n"]}

        self.job = self.app.job(URN, **self.options())(on_loop if self.is_async else plain)
        self.job.enqueue({}, queue="warm-up")

    def publish_each(self, payloads: Iterable[Data]) -> None:
        self.handles = [*map(self.job.enqueue, payloads)]

    def publish_many(self, payloads: Iterable[Data]) -> None:
        self.handles = self.job.enqueue_many(payloads)

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.handler = handler
        self.app.consume(max_messages=count, concurrency=concurrency, timeout=None)
        self.check()

    def check(self) -> None:
        assert self.handles[-1].result(0) == {"n": len(self.handles) - 1}


class TrackedAsync(Tracked):
    is_async = True


class _Untracked(Tracked):
    def options(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        pass


class BatchMembers(_Untracked):
    def publish_many(self, payloads: Iterable[Data]) -> None:
        with self.app.batch(then="urn:shop:done", queue="done") as self.batch:
            for data in payloads:
                self.batch.add(self.job, data)

    def check(self) -> None:
        assert (self.batch.status().state, self.depth("done")) == ("finished", 1)


class Debounced(_Untracked):
    """Each message has a key of its own, so that all of them run."""

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.job.enqueue(data, debounce_key=f"order-{data['n']}")


class RateLimited(_Untracked):
    def options(self) -> dict[str, Any]:
        from babelqueue import RateLimit

        return {"limits": [RateLimit(f"{UNREACHED}/s")]}


class ConcurrencyLimited(_Untracked):
    def options(self) -> dict[str, Any]:
        from babelqueue import ConcurrencyLimit

        return {"limits": [ConcurrencyLimit(UNREACHED)]}


class LimitedForEachKey(_Untracked):
    def options(self) -> dict[str, Any]:
        from babelqueue import ConcurrencyLimit

        return {"limits": [ConcurrencyLimit(1, key=lambda data: data["n"])]}


class BullMq(Driver):
    is_async = True
    padding = ENVELOPE_OVERHEAD

    def connect(self) -> None:
        import uvloop
        from bullmq import Queue

        async def open_queue() -> None:
            await Queue("warm-up", {"connection": self.url}).add(URN, {})
            self.jobs = Queue(self.queue, {"connection": self.url})

        self.run = uvloop.new_event_loop().run_until_complete
        self.run(open_queue())

    def publish_each(self, payloads: Iterable[Data]) -> None:
        async def one_by_one() -> None:
            for data in payloads:
                await self.jobs.add(URN, data)

        self.run(one_by_one())

    def publish_many(self, payloads: Iterable[Data]) -> None:
        jobs = ({"name": URN, "data": data} for data in payloads)
        while batch := list(itertools.islice(jobs, BULLMQ_BATCH)):
            self.run(self.jobs.addBulk(batch))

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        from bullmq import Worker

        async def work() -> None:
            done, runs = asyncio.Event(), itertools.count(1)

            async def process(job: Any, token: str) -> Data:
                await handler(job.data, None)
                if next(runs) == count:
                    done.set()
                return {"n": job.data["n"]}

            options = {"connection": self.url, "concurrency": BULLMQ_CONCURRENCY}
            self.worker = Worker(self.queue, process, options)
            await done.wait()

        self.run(work())
