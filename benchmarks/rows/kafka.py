"""Kafka. The published SDK does not wait for delivery reports when it publishes, and we do."""

from benchmarks.brokers import kafka, kafka_mock
from benchmarks.measuring import Broker, Row, Run
from benchmarks.probes.kafka import consume, publish_many, reinject
from benchmarks.rows.kinds import footprint, off_the_happy_path, pair, row


def rates(broker: Broker, count: int, peer_consumes: int, peer_reinjects: int) -> list[Row]:
    return [
        row("consume", "consume", *pair(Run(broker, consume, count), peer_consumes), 18),
        row("publish_many", "publish", *pair(Run(broker, publish_many, 40_000), 12_000), 3),
        row("reinjector", "reinject", *pair(Run(broker, reinject, count), peer_reinjects), 10),
    ]


ROWS = [
    *rates(kafka_mock, 28_000, 3_000, 12),
    *rates(kafka, 50_000, 800, 5),
    footprint(kafka, 100_000),
    footprint(kafka, 150, 990_000),
    *off_the_happy_path(kafka, 20_000),
]
