"""The messages of one measurement, and its timing."""

import itertools
import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.drivers.base import Data, Driver, Handler


class Workload:
    """`count` numbered orders of `size` bytes each, and how often each was handled."""

    def __init__(self, driver: Driver, count: int, size: int) -> None:
        self.driver = driver
        self.count = count
        self.size = size
        self.figures: dict[str, float] = {}
        self.arrivals = bytearray(count)
        self.order = {"n": count, "customer": "Ada Lovelace", "total": 42.5, "note": ""}
        bare = len(json.dumps(self.order, separators=(",", ":")))
        self.order["note"] = "x" * (size + driver.padding - bare)

    def use_records(self) -> None:
        """Fill each order with lines, as applications write them, in place of one long text."""
        rng, lines, size = random.Random(0), [], len(self.order["note"])
        while size > 0:
            line = {
                "sku": f"A-{rng.randrange(10**6)}",
                "name": rng.choice(["Crème brûlée", "東京 tea", 'A 12" pan', "Widget"]),
                "count": rng.randrange(1, 9),
                "price": rng.randrange(10_000) / 100,
                "coupon": rng.choice([None, "SPRING"]),
                "tags": ["new", "gift"][: rng.randrange(3)],
            }
            lines.append(line)
            size -= len(json.dumps(line, separators=(",", ":"), ensure_ascii=False).encode()) + 1
        self.order |= {"note": "", "lines": lines[:-1]}

    def payloads(self) -> Iterator[Data]:
        return (self.order | {"n": n} for n in range(self.count))

    def fill(self) -> None:
        self.driver.publish_many(self.payloads())

    def time_bulk_publish(self) -> None:
        """The payloads are built before the timing starts."""
        payloads = list(self.payloads())
        with self.timed("publish"):
            self.driver.publish_many(payloads)

    def record_arrival(self, data: Data, meta: Any) -> None:
        self.arrivals[data["n"]] += 1

    async def arecord_arrival(self, data: Data, meta: Any) -> None:
        self.arrivals[data["n"]] += 1

    def drain(self, handler: Handler | None = None, concurrency: int = 1) -> None:
        handler = handler or (self.arecord_arrival if self.driver.is_async else self.record_arrival)
        self.driver.consume(self.count, handler, concurrency)
        self.expect_each_once()

    def expect_each_once(self) -> None:
        self.expect_all(self.arrivals.count(1), "arrived exactly once")

    def expect_all(self, found: int, outcome: str) -> None:
        if found != self.count:
            sys.exit(f"{found:,} of {self.count:,} messages {outcome}")

    def start(self) -> None:
        self._started = time.perf_counter(), time.process_time()

    def stop(self, step: str, count: int | None = None) -> None:
        """Record the step's messages a second, and this process's CPU microseconds for each."""
        (wall, cpu), count = self._started, count or self.count
        self.figures[step] = count / (time.perf_counter() - wall)
        self.figures[f"{step} cpu"] = (time.process_time() - cpu) / count * 1e6

    @contextmanager
    def timed(self, step: str) -> Iterator[None]:
        self.start()
        yield
        self.stop(step)

    def microseconds(self, step: str) -> float:
        return 1e6 / self.figures[step]

    def steady_handler(self, wait: float = 0) -> Handler:
        """Times "consume" from the first handler to the last, leaving out a worker's start."""
        import asyncio

        begun, ended = itertools.count(), itertools.count(1)

        def begin() -> None:
            if not next(begun):
                self.start()

        def end(data: Data) -> None:
            self.record_arrival(data, None)
            if next(ended) == self.count:
                self.stop("consume")

        def handler(data: Data, meta: Any) -> None:
            begin()
            if wait:
                time.sleep(wait)
            end(data)

        async def async_handler(data: Data, meta: Any) -> None:
            begin()
            if wait:
                await asyncio.sleep(wait)
            end(data)

        return async_handler if self.driver.is_async else handler
