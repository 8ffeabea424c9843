"""RabbitMQ. The published SDK does not wait for confirms when it publishes, and we do."""

from dataclasses import replace

from benchmarks.brokers import rabbitmq
from benchmarks.drivers import bare_clients
from benchmarks.drivers.sdks import IdlePublishedSdk
from benchmarks.libraries import DRAMATIQ, SDK
from benchmarks.measuring import Run
from benchmarks.rows.builders import (
    DEFAULT_TARGET,
    bare_client_row,
    memory_row,
    row,
    special_case_rows,
    with_peer,
)
from benchmarks.scenarios.common import idle_latency, in_bulk, one_by_one

_BULK = with_peer(Run(rabbitmq, in_bulk, 15_000), 3_000)
_SINGLE = with_peer(Run(rabbitmq, one_by_one, 1_500), 1_500, DRAMATIQ)
_IDLE = with_peer(Run(rabbitmq, idle_latency, 7), 5, replace(SDK, driver=IdlePublishedSdk))

ROWS = [
    row("consume", "consume", *_BULK, 8),
    row("publish_many", "publish", *_BULK, 1),
    row("publish", "publish", *_SINGLE),
    bare_client_row(rabbitmq, bare_clients.RabbitMq, 1_500),
    row("consume", "consume", _BULK[0], _SINGLE[1], DEFAULT_TARGET),
    row("idle, publish to handler", "latency", *_IDLE, 50, " ms"),
    memory_row(rabbitmq, 50_000),
    memory_row(rabbitmq, 150, 1_000_000),
    *special_case_rows(rabbitmq, 10_000),
]
