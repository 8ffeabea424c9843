"""What only PostgreSQL is measured on: an old snapshot, and workers that compete for a backlog."""

import statistics
import sys
import time
from typing import Any

from benchmarks.drivers.base import URN, Data, Driver
from benchmarks.scenarios.databases import (
    BACKLOG,
    BACKLOG_SAMPLES,
    PROCESSES,
    consume_rate,
    spawn,
    start,
)
from benchmarks.scenarios.workload import Workload

PRIORITIES = 10
PRIORITY_RUN = 500
"""How many messages in a row have one priority."""
KEYS = 1_000


def with_priorities(work: Workload) -> None:
    payloads = list(work.payloads())
    for number, at in enumerate(range(0, work.count, PRIORITY_RUN)):
        work.driver.publish_at_priority(payloads[at : at + PRIORITY_RUN], number % PRIORITIES)
    work.drain(work.steady_handler())


def with_keys(work: Workload) -> None:
    app = work.driver.app
    with app.transaction():
        for data in work.payloads():
            app.publish(URN, data, key=str(data["n"] % KEYS))
    work.drain(work.steady_handler())


def several_workers(work: Workload) -> None:
    """From the first handler in any of them, until a backlog is handled."""
    work.fill()
    arrivals, ready = spawn.RawArray("b", work.count), spawn.Barrier(PROCESSES + 1)
    for _ in range(PROCESSES):
        start(work, _consume, ready, arrivals)
    ready.wait()
    while 1 not in bytes(arrivals):
        time.sleep(0.001)
    started = time.perf_counter()
    while 0 in bytes(arrivals):
        time.sleep(0.005)
    work.figures["consume"] = work.count / (time.perf_counter() - started)
    work.arrivals[:] = bytes(arrivals)
    work.expect_each_once()


def under_old_snapshot(work: Workload) -> None:
    """The rate before and after a million messages whose rows vacuum cannot remove."""
    import psycopg

    def sample() -> float:
        return statistics.median(consume_rate(work, work.driver) for _ in range(BACKLOG_SAMPLES))

    with psycopg.connect(work.driver.url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        work.figures["before"] = sample()
        for _ in range(BACKLOG // work.count - BACKLOG_SAMPLES):
            consume_rate(work, work.driver)
        work.figures["after"] = sample()
        reader.execute("SELECT 1")  # It fails if the snapshot did not last.


def _consume(driver: Driver, ready: Any, arrivals: Any) -> None:
    def handler(data: Data, meta: Any) -> None:
        arrivals[data["n"]] += 1

    async def async_handler(data: Data, meta: Any) -> None:
        arrivals[data["n"]] += 1

    ready.wait()
    driver.consume(sys.maxsize, async_handler if driver.is_async else handler)
