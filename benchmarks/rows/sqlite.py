"""The embedded queue, on a file and in memory."""

from dataclasses import replace

from benchmarks.brokers import memory, sqlite
from benchmarks.drivers import bare_clients
from benchmarks.libraries import HUEY, LOCALQUEUE
from benchmarks.measuring import Row, Run
from benchmarks.rows.builders import (
    DEFAULT_TARGET,
    backlog_row,
    bare_client_row,
    memory_row,
    row,
    with_peer,
)
from benchmarks.scenarios import databases as scenarios
from benchmarks.scenarios.common import in_bulk, one_by_one

BULK = Run(sqlite, in_bulk, 50_000)
SINGLE = Run(sqlite, one_by_one, 2_500)
_LOCALQUEUE = replace(SINGLE, library=LOCALQUEUE)
_HUEY = replace(SINGLE, library=HUEY)
_THREADS = Run(sqlite, scenarios.publish_from_threads, 6_000)
_IDLE = Run(sqlite, scenarios.idle_worker, 21, once=True)
_MEMORY = with_peer(Run(memory, one_by_one, 60_000), 30_000)


def processes(what: str, method: str, count: int) -> Row:
    run = Run(sqlite, scenarios.across_processes, count, options={"method": method})
    return row(f"4 producers and 4 workers, {what}", "rate", *with_peer(run, 1_000, LOCALQUEUE), 5)


ROWS = [
    row("consume", "consume", BULK, _LOCALQUEUE, 15),
    row("consume", "consume", BULK, _HUEY, DEFAULT_TARGET),
    row("publish", "publish", SINGLE, _LOCALQUEUE, 0.9),
    row("publish", "publish", SINGLE, _HUEY, 0.9),
    bare_client_row(sqlite, bare_clients.Sqlite, 3_000),
    row(
        "publish_many",
        "publish",
        BULK,
        Run(sqlite, scenarios.publish_only, BULK.count, LOCALQUEUE),
        1,
    ),
    row("publish from 8 threads", "publish", _THREADS, SINGLE, 3, baseline="one thread"),
    backlog_row(sqlite, "waiting", priority=-1),
    backlog_row(sqlite, "delayed", delay=3600),
    processes("publish", "publish_each", 3_000),
    processes("publish_many", "publish_many", 30_000),
    row("idle, publish to handler in another process", "latency", _IDLE, target=20, unit=" ms"),
    row("idle worker's load", "load", _IDLE, target=1, unit="% of a core"),
    memory_row(sqlite, 100_000),
    memory_row(sqlite, 150, 1_000_000),
    row("consume", "consume", *_MEMORY, 3),
    row("publish", "publish", *_MEMORY, 1),
]
