"""RabbitMQ. The published SDK does not wait for confirms when it publishes, and we do."""

from dataclasses import replace

from benchmarks.brokers import rabbitmq
from benchmarks.drivers.sdks import WaitingSdk
from benchmarks.libraries import DRAMATIQ, SDK
from benchmarks.measuring import Run
from benchmarks.probes.core import idle_latency, in_bulk, one_by_one
from benchmarks.rows.kinds import BEST_PEER, footprint, off_the_happy_path, pair, row

_BULK = pair(Run(rabbitmq, in_bulk, 15_000), 3_000)
_SINGLE = pair(Run(rabbitmq, one_by_one, 1_500), 1_500, DRAMATIQ)
_IDLE = pair(Run(rabbitmq, idle_latency, 7), 5, replace(SDK, driver=WaitingSdk))

ROWS = [
    row("consume", "consume", *_BULK, 8),
    row("publish_many", "publish", *_BULK, 1),
    row("publish", "publish", *_SINGLE, 1),
    row("consume", "consume", _BULK[0], _SINGLE[1], BEST_PEER),
    row("idle, publish to handler", "latency", *_IDLE, 50, " ms"),
    footprint(rabbitmq, 50_000),
    footprint(rabbitmq, 150, 1_000_000),
    *off_the_happy_path(rabbitmq, 10_000),
]
