"""Tracking, schedules, limits, debouncing and batches, on each state store."""

from dataclasses import replace

from benchmarks.brokers import postgres, redis, sqlite
from benchmarks.drivers import jobs as drivers
from benchmarks.libraries import BULLMQ, Library
from benchmarks.measuring import Broker, Row, Run
from benchmarks.rows.builders import row, with_peer
from benchmarks.scenarios import jobs as scenarios
from benchmarks.scenarios.common import one_by_one, steady

COUNT = 30_000
BACKLOG = 100_000
_UNREACHED = {
    "a rate limit": drivers.RateLimited,
    "a concurrency limit": drivers.ConcurrencyLimited,
    "a concurrency limit for each key": drivers.LimitedForEachKey,
}


def run(broker: Broker, driver: type, scenario=steady, count: int = COUNT, **details) -> Run:
    return Run(broker, scenario, count, Library("ours", driver), **details)


def beside_bullmq() -> list[Row]:
    plain, on_loop = run(redis, drivers.Tracked), run(redis, drivers.TrackedAsync)
    many_tasks = replace(on_loop, options={"concurrency": drivers.BULLMQ_CONCURRENCY})
    peer = with_peer(plain, 8_000, BULLMQ)[1]
    stored = run(redis, drivers.Tracked, scenarios.with_records_stored, once=True)
    single = with_peer(run(redis, drivers.Tracked, one_by_one, 3_000), 2_000, BULLMQ)
    return [
        row("tracked consume", "consume", plain, peer, 6),
        row("tracked consume, async", "consume", on_loop, peer, 6),
        row("tracked consume, async at concurrency 100", "consume", many_tasks, peer, 6),
        row(f"tracked consume, {scenarios.STORED:,} stored", "consume", stored, peer, 6),
        row("tracked enqueue_many", "publish", plain, peer, 2),
        row("tracked enqueue", "publish", *single),
    ]


def on_store(broker: Broker) -> list[Row]:
    plain, tracked = Run(broker, steady, COUNT), run(broker, drivers.Tracked)
    members = run(broker, drivers.BatchMembers)
    singly = Run(broker, one_by_one, 2_000)
    debounced = run(broker, drivers.Debounced, one_by_one, 2_000)
    stored = run(broker, drivers.Tracked, scenarios.with_records_stored, once=True)
    waited = run(broker, drivers.Tracked, scenarios.result_latency, 41, once=True)
    by_rate = Run(broker, scenarios.behind_a_rate_limit, BACKLOG, once=True)
    by_slots = Run(
        broker, scenarios.behind_a_concurrency_limit, 5_000, once=True, options={"workers": 3}
    )

    def beside_plain(what: str, figure: str, ours: Run, theirs: Run = plain) -> Row:
        return row(what, figure, ours, theirs, baseline="a plain job")

    behind = f"{BACKLOG:,} behind {scenarios.RATE} a second"
    return [
        beside_plain("tracked consume", "consume", tracked),
        beside_plain("tracked consume, async", "consume", run(broker, drivers.TrackedAsync)),
        beside_plain("tracked enqueue_many", "publish", tracked),
        row(
            f"tracked consume, {scenarios.STORED:,} stored",
            "consume",
            stored,
            tracked,
            baseline="none",
        ),
        row("tracked, from a job's end to its result", "latency", waited, target=50, unit=" ms"),
        *(
            row(
                f"from a tick to its handler, {count:,} due at once",
                "latency",
                Run(broker, scenarios.tick_latency, count, once=True),
                target=1_000,
                unit=" ms",
            )
            for count in (1, 1_000)
        ),
        beside_plain("batch members, add", "publish", members),
        row("batch members, consume", "consume", members, tracked, 0.5, baseline="tracked jobs"),
        beside_plain("debounced publish", "publish", debounced, singly),
        beside_plain("debounced consume", "consume", debounced, singly),
        *(
            beside_plain(f"consume within {name}", "consume", run(broker, driver))
            for name, driver in _UNREACHED.items()
        ),
        row(f"{behind}, unused", "unused", by_rate, target=10, unit="%"),
        row(f"{behind}, worker's load", "load", by_rate, unit="% of a core"),
        row(
            "3 workers behind a concurrency limit, unused", "unused", by_slots, target=10, unit="%"
        ),
    ]


ROWS = beside_bullmq() + [each for broker in (redis, postgres, sqlite) for each in on_store(broker)]
