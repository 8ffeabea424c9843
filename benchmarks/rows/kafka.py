"""Kafka. The published SDK does not wait for delivery reports when it publishes, and we do."""

from benchmarks.brokers import kafka, kafka_mock
from benchmarks.drivers import bare_clients
from benchmarks.measuring import Broker, Row, Run
from benchmarks.rows.builders import bare_client_row, memory_row, row, special_case_rows, with_peer
from benchmarks.scenarios.kafka import consume, publish_many, reinject


def rates(broker: Broker, count: int, peer_consumes: int, peer_reinjects: int) -> list[Row]:
    return [
        row("consume", "consume", *with_peer(Run(broker, consume, count), peer_consumes), 18),
        row("publish_many", "publish", *with_peer(Run(broker, publish_many, 40_000), 12_000), 3),
        row("reinjector", "reinject", *with_peer(Run(broker, reinject, count), peer_reinjects), 10),
    ]


ROWS = [
    *rates(kafka_mock, 28_000, 3_000, 12),
    *rates(kafka, 50_000, 800, 5),
    bare_client_row(kafka, bare_clients.Kafka, 2_000),
    memory_row(kafka, 100_000),
    memory_row(kafka, 150, 990_000),
    *special_case_rows(kafka, 20_000),
]
