"""The scenarios that run on every broker: rates, latency, memory and start-up."""

import random
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.drivers.base import Data
from benchmarks.scenarios.workload import Workload


def in_bulk(work: Workload, records: bool = False) -> None:
    if records:
        work.use_records()
    work.time_bulk_publish()
    with work.timed("consume"):
        work.drain()


def one_by_one(work: Workload) -> None:
    payloads = list(work.payloads())
    with work.timed("publish"):
        work.driver.publish_each(payloads)
    with work.timed("consume"):
        work.drain()


def single_publishes(work: Workload) -> None:
    """The first tenth is not timed, so that neither side pays for connecting or for a new queue."""
    payloads, untimed = list(work.payloads()), work.count // 10
    work.driver.publish_each(payloads[:untimed])
    work.start()
    work.driver.publish_each(payloads[untimed:])
    work.stop("publish", work.count - untimed)
    work.expect_all(work.driver.depth(work.driver.queue), "were stored")


def from_tasks(work: Workload, tasks: int = 100) -> None:
    """Single publishes from many coroutines at once, as a web server makes them."""
    payloads = list(work.payloads())
    with work.timed("publish"):
        work.driver.publish_from_tasks([payloads[n::tasks] for n in range(tasks)])
    work.drain()


def steady(work: Workload, wait: float = 0, concurrency: int = 1, records: bool = False) -> None:
    if records:
        work.use_records()
    with work.timed("publish"):
        work.fill()
    work.drain(work.steady_handler(wait), concurrency)


def idle_latency(work: Workload) -> None:
    """Median milliseconds from the call of publish to the handler, on a worker that is waiting."""
    published_at: list[float] = []
    latencies: list[float] = []
    handled = threading.Semaphore(0)

    def handler(data: Data, meta: Any) -> None:
        latencies.append(time.perf_counter() - published_at[data["n"]])
        work.record_arrival(data, meta)
        handled.release()

    def produce() -> None:
        # Uneven pauses, so that publishes do not fall in step with a worker that polls.
        pauses = random.Random(0)
        for data in work.payloads():
            time.sleep(pauses.uniform(0.05, 0.25))
            published_at.append(time.perf_counter())
            work.driver.publish_each([data])
            handled.acquire()

    threading.Thread(target=produce, daemon=True).start()
    work.drain(handler)
    work.figures["latency"] = statistics.median(latencies) * 1000


def fill(work: Workload) -> None:
    work.fill()


def peak_memory(work: Workload) -> None:
    """Megabytes that it takes to drain what another process has filled."""
    work.drain()
    # Not getrusage, whose peak starts at the size of the parent process.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    work.figures["memory"] = int(kilobytes) * 1024 / 1e6


def start_up(work: Workload, statement: str) -> None:
    """Milliseconds for `statement`, in an interpreter that has imported nothing else."""
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    seconds = subprocess.check_output([sys.executable, "-E", "-c", script])
    work.figures["time"] = float(seconds) * 1000
