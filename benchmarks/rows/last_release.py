"""Large messages, async publishes, failures and redrives, beside our release 0.1.0."""

from dataclasses import replace

from benchmarks.brokers import distant_sqs, kafka, rabbitmq, redis, sqlite, sqs
from benchmarks.drivers import sdks
from benchmarks.libraries import OURS_ASYNC, RELEASED
from benchmarks.measuring import Broker, Row, Run
from benchmarks.rows.builders import row
from benchmarks.scenarios import special_cases
from benchmarks.scenarios.common import in_bulk, one_by_one, steady


def beside_release(what: str, figure: str, run: Run, target: float) -> Row:
    driver = sdks.ReleasedAsync if run.library is OURS_ASYNC else sdks.Released
    return row(what, figure, run, replace(run, library=replace(RELEASED, driver=driver)), target)


def records(broker: Broker, count: int) -> Row:
    run = Run(broker, steady, count, size=10_000, options={"records": True})
    return beside_release("publish_many, 10 KB of records", "publish", run, 2)


ROWS = [
    beside_release("consume, 10 KB of text", "consume", Run(redis, in_bulk, 8_000, size=10_000), 3),
    beside_release(
        "consume, 100 KB of text", "consume", Run(redis, in_bulk, 1_000, size=100_000), 3
    ),
    beside_release(
        "apublish, one at a time", "publish", Run(redis, one_by_one, 15_000, OURS_ASYNC), 1.5
    ),
    beside_release(
        "idempotent handler", "consume", Run(redis, special_cases.idempotent, 25_000), 4
    ),
    beside_release(
        "every message failing 3 times", "consume", Run(redis, special_cases.failing, 6_000), 2
    ),
    beside_release("consume", "consume", Run(redis, in_bulk, 60_000), 0.9),
    records(redis, 10_000),
    records(sqlite, 5_000),
    records(rabbitmq, 3_000),
    beside_release("redrive", "redrive", Run(rabbitmq, special_cases.redriving, 5_000), 2),
    records(kafka, 5_000),
    records(sqs, 1_000),
    beside_release("redrive", "redrive", Run(sqs, special_cases.redriving, 1_000), 2),
    beside_release("redrive", "redrive", Run(distant_sqs, special_cases.redriving, 1_000), 2),
]
