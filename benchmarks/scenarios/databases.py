"""Queues in a database under a backlog, and among threads and processes."""

import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.drivers.base import URN, Data, Driver
from benchmarks.scenarios.common import in_bulk
from benchmarks.scenarios.workload import Workload

BACKLOG = 1_000_000
BACKLOG_SAMPLES = 3
PROCESSES = 4
THREADS = 8
IDLE_SECONDS = 3

spawn = multiprocessing.get_context("spawn")


def consume_rate(like: Workload, driver: Driver) -> float:
    """Of a new batch of messages."""
    sample = Workload(driver, like.count, like.size)
    in_bulk(sample)
    return sample.figures["consume"]


def behind_backlog(work: Workload, dead: bool = False, **options: Any) -> None:
    """Builds the backlog once, which is slow, then samples it and an empty one in turn."""
    full = work.driver
    queue = full.dead_letter_queue() if dead else full.queue
    full.app.publish_many(URN, (work.order for _ in range(BACKLOG)), queue=queue, **options)
    sides = {"behind": full, "empty": type(full)(f"{full.url}-empty", full.queue)}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(BACKLOG_SAMPLES):
        for name, driver in sides.items():
            rates[name].append(consume_rate(work, driver))
    work.figures |= {name: statistics.median(each) for name, each in rates.items()}


def publish_only(work: Workload) -> None:
    """For localqueue, which would take 40 times as long to consume them."""
    work.time_bulk_publish()
    work.expect_all(work.driver.store.stats()["ready"], "were written")


def publish_from_threads(work: Workload) -> None:
    payloads = list(work.payloads())
    with ThreadPoolExecutor(THREADS) as pool, work.timed("publish"):
        list(pool.map(work.driver.publish_each, [payloads[n::THREADS] for n in range(THREADS)]))
    work.drain()


def across_processes(work: Workload, method: str) -> None:
    """Four producers and four workers, until all is handled."""
    payloads, arrivals = list(work.payloads()), spawn.RawArray("b", work.count)
    ready = spawn.Barrier(2 * PROCESSES + 1)
    for n in range(PROCESSES):
        start(work, _produce, ready, method, payloads[n::PROCESSES])
        start(work, _consume, ready, arrivals)
    ready.wait()
    started = time.perf_counter()
    while 0 in bytes(arrivals):
        time.sleep(0.005)
    work.figures["rate"] = work.count / (time.perf_counter() - started)


def idle_worker(work: Workload) -> None:
    """A worker in another process: milliseconds to wake, and percent of a core while it waits."""
    reports, latencies, pauses = spawn.SimpleQueue(), [], random.Random(0)
    start(work, _report, reports)
    for data in work.payloads():
        time.sleep(pauses.uniform(0.02, 0.08))
        started = time.monotonic()
        work.driver.publish_each([data])
        wall, cpu = reports.get()
        latencies.append(wall - started)
    time.sleep(IDLE_SECONDS)
    work.driver.publish_each([work.order])
    later_wall, later_cpu = reports.get()
    work.figures["latency"] = statistics.median(latencies) * 1000
    work.figures["load"] = (later_cpu - cpu) / (later_wall - wall) * 100


def start(work: Workload, role: Callable[..., None], *arguments: Any) -> None:
    where = type(work.driver), work.driver.url, work.driver.queue
    spawn.Process(target=_run_role, args=[role, *where, *arguments], daemon=True).start()


def _run_role(
    role: Callable[..., None], kind: type[Driver], url: str, queue: str, *rest: Any
) -> None:
    role(kind(url, queue), *rest)


def _produce(driver: Driver, ready: Any, method: str, payloads: list[Data]) -> None:
    ready.wait()
    getattr(driver, method)(payloads)


def _consume(driver: Driver, ready: Any, arrivals: Any) -> None:
    ready.wait()
    driver.consume(sys.maxsize, lambda data, meta: arrivals.__setitem__(data["n"], 1))


def _report(driver: Driver, reports: Any) -> None:
    driver.app.register(URN, lambda data: reports.put((time.monotonic(), time.process_time())))
    driver.app.run()
