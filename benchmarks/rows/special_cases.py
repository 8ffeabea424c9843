"""Inputs and paths that nothing was tuned for, on Redis and SQLite."""

from dataclasses import replace

from benchmarks import brokers
from benchmarks.libraries import LOCALQUEUE, OURS_ASYNC, SDK, Library
from benchmarks.measuring import Broker, Row, Run
from benchmarks.rows import redis, sqlite
from benchmarks.rows.builders import DEFAULT_TARGET, row, with_peer
from benchmarks.scenarios import special_cases
from benchmarks.scenarios.common import from_tasks, in_bulk, one_by_one

# Each has its payload's bytes, our count and the peer's.
SIZES = {
    "100 bytes": (100, 50_000, 1_500),
    "10 KB of text": (10_000, 6_000, 1_000),
    "10 KB of records": (10_000, 3_000, 1_000),
    "100 KB of text": (100_000, 800, 300),
    "1 MB of text": (1_000_000, 80, 40),
    "1 MB of records": (1_000_000, 40, 20),
}


def sizes(broker: Broker, peer: Library) -> list[Row]:
    rows = []
    for label, (size, count, peer_count) in SIZES.items():
        run = Run(broker, in_bulk, count, size=size, options={"records": "records" in label})
        sides = with_peer(run, peer_count, peer)
        for what, step in ("consume", "consume"), ("publish_many", "publish"):
            disk_bound = broker is brokers.sqlite and (step == "publish" or size >= 1_000_000)
            rows.append(
                row(f"{what}, {label}", step, *sides, None if disk_bound else DEFAULT_TARGET)
            )
    return rows


def against_ourselves(bulk: Run, single: Run) -> list[Row]:
    in_async = replace(bulk, library=OURS_ASYNC)
    one_in_async = replace(single, library=OURS_ASYNC, count=single.count // 2)
    in_tasks = replace(in_async, scenario=from_tasks, count=20_000)
    queues = replace(bulk, scenario=special_cases.many_queues)
    scaling = replace(bulk, count=200_000), replace(bulk, count=20_000)
    return [
        row("consume, async handler", "consume", in_async, bulk, baseline="a plain handler"),
        row("apublish_many", "publish", in_async, bulk, baseline="publish_many"),
        row("apublish", "publish", one_in_async, single, baseline="publish"),
        row("apublish from 100 tasks", "publish", in_tasks, single, baseline="publish"),
        row("consume, ten queues", "consume", queues, bulk, baseline="one queue"),
        row("consume, 200,000 messages", "consume", *scaling, baseline="20,000"),
        row("publish_many, 200,000 messages", "publish", *scaling, baseline="20,000"),
    ]


def busy(broker: Broker, peer: Library) -> Row:
    return row(
        "consume, 1 ms of CPU",
        "consume",
        *with_peer(Run(broker, special_cases.busy, 500), 400, peer),
    )


def idempotent(broker: Broker) -> Row:
    """The store is on the queue's server."""
    return row(
        "consume, an idempotent handler", "consume", Run(broker, special_cases.idempotent, 20_000)
    )


def failures(broker: Broker) -> list[Row]:
    rows = []
    for what, figure, scenario, count, peer_count in (
        ("every message failing 3 times", "consume", special_cases.failing, 2_000, 400),
        ("all poison", "consume", special_cases.poison, 20_000, 1_200),
        ("redrive", "redrive", special_cases.redriving, 30_000, 1_500),
    ):
        ours, theirs = with_peer(Run(broker, scenario, count), peer_count)
        comparison = (theirs, DEFAULT_TARGET) if broker is brokers.redis else ()
        rows.append(row(what, figure, ours, *comparison))
    million = replace(ours, count=1_000_000, once=True)
    return [*rows, row("redrive of 1,000,000", "redrive", million, ours, baseline="30,000")]


def distant() -> list[Row]:
    ours, theirs = with_peer(Run(brokers.distant_redis, in_bulk, 40_000), 250)
    return [
        row("consume", "consume", ours, theirs, DEFAULT_TARGET),
        row("publish_many", "publish", ours, theirs, DEFAULT_TARGET),
        row("publish", "publish", Run(brokers.distant_redis, one_by_one, 400), theirs),
    ]


ROWS = [
    *sizes(brokers.redis, SDK),
    busy(brokers.redis, SDK),
    idempotent(brokers.redis),
    *failures(brokers.redis),
    *against_ourselves(redis.bulk(brokers.redis)[0], redis.single(brokers.redis)),
    *distant(),
    *sizes(brokers.sqlite, LOCALQUEUE),
    busy(brokers.sqlite, LOCALQUEUE),
    idempotent(brokers.sqlite),
    *failures(brokers.sqlite),
    *against_ourselves(sqlite.BULK, sqlite.SINGLE),
]
