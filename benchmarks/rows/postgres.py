"""PostgreSQL, with every commit synced, beside the other Python queues on it."""

from benchmarks.brokers import postgres
from benchmarks.drivers import bare_clients
from benchmarks.libraries import AWA, PGQUEUER, PROCRASTINATE
from benchmarks.measuring import Row, Run
from benchmarks.rows.builders import (
    DEFAULT_TARGET,
    backlog_row,
    bare_client_row,
    memory_row,
    row,
    with_peer,
)
from benchmarks.scenarios import postgres as scenarios
from benchmarks.scenarios.common import in_bulk, one_by_one, steady
from benchmarks.scenarios.databases import BACKLOG, idle_worker

BULK = Run(postgres, steady, 60_000)
SINGLE = Run(postgres, one_by_one, 3_000)
_BULK_COUNTS = {PGQUEUER: 20_000, AWA: 10_000, PROCRASTINATE: 1_000}
_SINGLE_COUNTS = {PGQUEUER: 2_000, AWA: 800, PROCRASTINATE: 600}
_RECORDS = Run(postgres, in_bulk, 3_000, size=10_000, options={"records": True})
_WORKERS = Run(postgres, scenarios.several_workers, 80_000)
_IDLE = Run(postgres, idle_worker, 21, once=True)
_SNAPSHOT = Run(postgres, scenarios.under_old_snapshot, 50_000, once=True)


def beside_all(what: str, figure: str, ours: Run, counts: dict, target: float) -> list[Row]:
    """A target against the best peer is met when each of these rows meets it."""
    return [row(what, figure, *with_peer(ours, n, peer), target) for peer, n in counts.items()]


def of_size(label: str, size: int, count: int) -> list[Row]:
    # Not from the first handler, by which time a large batch has been fetched already.
    runs = with_peer(Run(postgres, in_bulk, count, size=size), count, PGQUEUER)
    return [
        row(f"consume, {label} of text", "consume", *runs),
        row(f"publish_many, {label} of text", "publish", *runs),
    ]


ROWS = [
    *beside_all("consume, once started", "consume", BULK, _BULK_COUNTS, DEFAULT_TARGET),
    *beside_all("publish_many", "publish", BULK, _BULK_COUNTS, DEFAULT_TARGET),
    *beside_all("publish", "publish", SINGLE, _SINGLE_COUNTS, 1.3),
    bare_client_row(postgres, bare_clients.Postgres, 3_000),
    *of_size("10 KB", 10_000, 5_000),
    *of_size("1 MB", 1_000_000, 100),
    row("publish_many, 10 KB of records", "publish", _RECORDS),
    row(
        f"consume, {scenarios.PRIORITIES} priorities",
        "consume",
        *with_peer(Run(postgres, scenarios.with_priorities, 40_000), 15_000, PGQUEUER),
    ),
    row(
        f"consume, {scenarios.KEYS:,} keys",
        "consume",
        Run(postgres, scenarios.with_keys, 20_000),
        BULK,
        baseline="no keys",
    ),
    row("consume, 4 workers", "consume", *with_peer(_WORKERS, 25_000, PGQUEUER)),
    row("consume, 4 workers", "consume", *with_peer(_WORKERS, 10_000, AWA)),
    backlog_row(postgres, "waiting", priority=-1),
    backlog_row(postgres, "delayed", delay=3600),
    backlog_row(postgres, "dead", dead=True),
    row(
        f"consume after {BACKLOG:,} under an old snapshot",
        "after",
        _SNAPSHOT,
        _SNAPSHOT,
        0.5,
        baseline="its start",
        peer_figure="before",
    ),
    row("idle, publish to handler in another process", "latency", _IDLE, target=10, unit=" ms"),
    row("idle worker's load", "load", _IDLE, target=1, unit="% of a core"),
    memory_row(postgres, 100_000),
    memory_row(postgres, 150, 1_000_000),
]
