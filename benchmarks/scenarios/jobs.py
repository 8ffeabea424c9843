"""Scenarios for tracking, schedules and limits."""

import statistics
import threading
import time

from benchmarks.drivers.base import URN
from benchmarks.scenarios.common import steady
from benchmarks.scenarios.workload import Workload

STORED = 1_000_000
RATE = 10
_WATCHED_SECONDS = 10


def with_records_stored(work: Workload) -> None:
    from babelqueue.envelope.ids import new_id
    from babelqueue.jobs.tracking.records import RECORDS, JobRecord, job_key
    from babelqueue.state.base import Put

    store = work.driver.app.features.state("this benchmark")
    value = RECORDS.encode(JobRecord("succeeded", 1, URN, "earlier", 1, result=b'c{"n":1}'))
    for _ in range(STORED // 10_000):
        groups = [[Put(job_key(new_id()), value, 3600)] for _ in range(10_000)]
        store.commit(groups, durable=False)
    steady(work)


def result_latency(work: Workload) -> None:
    """Median milliseconds from the end of a handler until `result()` returns."""
    driver, ended, latencies = work.driver, [], []

    def handler(data: dict, meta: object) -> None:
        time.sleep(0.03 + data["n"] % 7 / 300)  # Uneven, so as not to fall in step with a poll.
        ended.append(time.perf_counter())

    driver.handler = handler
    threading.Thread(target=driver.app.run, kwargs={"concurrency": 4}, daemon=True).start()
    for data in work.payloads():
        driver.job.enqueue(data).result(30)
        latencies.append(time.perf_counter() - ended[-1])
    work.figures["latency"] = statistics.median(latencies) * 1000


def tick_latency(work: Workload) -> None:
    """Median milliseconds from a tick's time to its handler, with `count` schedules."""
    from babelqueue import current_job

    app, latencies = work.driver.app, []

    def handler(data: dict) -> None:
        latencies.append(time.time() - current_job().scheduled_at.timestamp())

    app.register(URN, handler)
    for number in range(work.count):
        app.schedule(f"tick-{number}", URN, every=1)
    app.run(max_messages=5 * work.count, timeout=None)
    work.figures["latency"] = statistics.median(latencies) * 1000


def behind_a_rate_limit(work: Workload) -> None:
    """How much of the limit is used, and the worker's load once the backlog has been put back."""
    from babelqueue import RateLimit

    app, starts = work.driver.app, []
    limits = [RateLimit(f"{RATE}/s")]
    app.register(URN, lambda data: starts.append(time.monotonic()), limits=limits)
    work.fill()
    threading.Thread(target=app.run, daemon=True).start()
    while (app.stats().ready or 0) > 10 * RATE:
        time.sleep(0.5)
    time.sleep(3)
    before, cpu = len(starts), time.process_time()
    time.sleep(_WATCHED_SECONDS)
    work.figures["load"] = (time.process_time() - cpu) / _WATCHED_SECONDS * 100
    # Over whole windows, since starts come in bursts and a fixed time would cut one.
    windows = (len(starts) - before - 1) // RATE
    seconds = starts[before + windows * RATE] - starts[before]
    work.figures["unused"] = 100 - windows / seconds * 100
    assert all(later - earlier >= 1 for earlier, later in zip(starts, starts[RATE:], strict=False))


def behind_a_concurrency_limit(work: Workload, workers: int = 1) -> None:
    """The share of the time in which two slots are empty, with a backlog of 50 ms jobs."""
    from babelqueue import ConcurrencyLimit

    slots, busy = 2, []

    def handler(data: dict) -> None:
        started = time.monotonic()
        time.sleep(0.05)
        busy.append(time.monotonic() - started)

    work.fill()
    for _ in range(workers):
        app = work.driver.make_app(concurrency=8)
        app.register(URN, handler, limits=[ConcurrencyLimit(slots)])
        threading.Thread(target=app.run, daemon=True).start()
    time.sleep(2)
    before = len(busy)
    time.sleep(_WATCHED_SECONDS)
    work.figures["unused"] = max(100 - sum(busy[before:]) / _WATCHED_SECONDS / slots * 100, 0)
