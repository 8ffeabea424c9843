"""Both Redis layouts beside the published SDK, and Redis beside the task queues."""

from dataclasses import replace

from benchmarks.brokers import laravel, redis
from benchmarks.drivers import bare_clients
from benchmarks.drivers.task_queues import GeventCelery
from benchmarks.libraries import CELERY, DRAMATIQ, OURS_ASYNC, TASKIQ
from benchmarks.measuring import Broker, Row, Run
from benchmarks.rows.builders import DEFAULT_TARGET, bare_client_row, memory_row, row, with_peer
from benchmarks.scenarios.common import from_tasks, idle_latency, in_bulk, one_by_one, steady

WAITING = {"wait": 0.05, "concurrency": 200}


def bulk(broker: Broker) -> tuple[Run, Run]:
    return with_peer(Run(broker, in_bulk, 60_000), 2_500)


def single(broker: Broker) -> Run:
    return Run(broker, one_by_one, 8_000)


def layout(broker: Broker, client: type[bare_clients.BareClient], publish_many: float) -> list[Row]:
    ours, theirs = bulk(broker)
    return [
        row("consume", "consume", ours, theirs, 30),
        row("publish_many", "publish", ours, theirs, publish_many),
        # The published SDK's bulk run publishes one at a time, so it serves here too.
        row("publish", "publish", single(broker), theirs),
        bare_client_row(broker, client, 10_000),
    ]


def task_queues() -> list[Row]:
    idle, waiting = Run(redis, steady, 60_000), Run(redis, steady, 3_000, options=WAITING)
    counts = {CELERY: 1_500, DRAMATIQ: 4_000, TASKIQ: 4_000}
    peers = [replace(idle, library=peer, count=count) for peer, count in counts.items()]
    slow = "consume, 50 ms of waiting at concurrency 200"
    in_greenlets = replace(CELERY, driver=GeventCelery)
    in_tasks = Run(redis, from_tasks, 30_000, OURS_ASYNC)
    return [
        *(row("consume, once started", "consume", idle, peer, DEFAULT_TARGET) for peer in peers),
        *(row("publish", "publish", single(redis), peer) for peer in peers),
        row(
            "apublish from 100 tasks",
            "publish",
            *with_peer(in_tasks, 4_000, TASKIQ),
            DEFAULT_TARGET,
        ),
        row(slow, "consume", *with_peer(waiting, 1_500, in_greenlets)),
        row(slow, "consume", *with_peer(waiting, 3_000, DRAMATIQ)),
        row(
            f"{slow}, async",
            "consume",
            *with_peer(replace(waiting, library=OURS_ASYNC), 3_000, TASKIQ),
        ),
    ]


ROWS = [
    *layout(redis, bare_clients.Redis, publish_many=15),
    *layout(laravel, bare_clients.Laravel, publish_many=10),
    row(
        "idle, publish to handler", "latency", *with_peer(Run(redis, idle_latency, 7), 7), 25, " ms"
    ),
    *task_queues(),
    memory_row(redis, 100_000),
    memory_row(redis, 150, 1_000_000),
]
