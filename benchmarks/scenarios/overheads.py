"""Microseconds that a feature adds to each message, over a bare app on `memory://`."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.drivers.base import Driver
from benchmarks.drivers.sdks import Ours
from benchmarks.scenarios.common import one_by_one
from benchmarks.scenarios.workload import Workload

SAMPLES = 5

Sampler = Callable[[], Workload]


def record_overhead(work: Workload, bare: Sampler, with_feature: Sampler) -> None:
    """Short samples alternate, since a long run's drift would exceed the difference."""
    samples = [(bare(), with_feature()) for _ in range(SAMPLES)]
    for step in samples[0][0].figures.keys() & {"publish", "consume"}:
        extra = [
            with_it.microseconds(step) - plain.microseconds(step) for plain, with_it in samples
        ]
        work.figures[step] = statistics.median(extra)


def driver_overhead(work: Workload) -> None:
    def sample(driver: Driver) -> Workload:
        one_by_one(each := Workload(driver, work.count, work.size))
        return each

    record_overhead(work, partial(sample, _in_memory(work)), partial(sample, work.driver))


def idempotency_overhead(work: Workload) -> None:
    """The store is on the workload's broker, and the queue is in memory."""
    from babelqueue.idempotency import InMemoryStore, RedisStore, SqliteStore, wrap

    stores = {"memory": lambda url: InMemoryStore(), "sqlite": SqliteStore, "redis": RedisStore}
    url, driver = work.driver.url, _in_memory(work)

    def sample(decorate: Callable) -> Workload:
        each = Workload(driver, work.count, work.size)
        each.fill()
        with each.timed("consume"):
            each.drain(decorate(each.record_arrival))
        return each

    with stores[url.partition(":")[0]](url) as store:
        record_overhead(
            work, lambda: sample(lambda bare: bare), lambda: sample(partial(wrap, store))
        )


def _in_memory(work: Workload) -> Driver:
    return Ours("memory://", work.driver.queue)
