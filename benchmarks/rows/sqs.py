"""Amazon SQS, on ElasticMQ."""

from benchmarks.brokers import distant_sqs, sqs
from benchmarks.drivers import bare_clients
from benchmarks.measuring import Run
from benchmarks.rows.builders import bare_client_row, memory_row, row, special_case_rows, with_peer
from benchmarks.scenarios.common import in_bulk
from benchmarks.scenarios.special_cases import redriving
from benchmarks.scenarios.sqs import requests

_REQUESTS = Run(sqs, requests, 5_000, once=True)
_BULK = with_peer(Run(sqs, in_bulk, 3_000), 300)

ROWS = [
    # The rows that are not timed come first, and warm the server up.
    row("requests to consume", "consume", _REQUESTS, target=0.3, unit=" a message"),
    row("requests to publish_many", "publish", _REQUESTS, target=0.11, unit=" a message"),
    memory_row(sqs, 10_000),
    memory_row(sqs, 80, 1_000_000),
    row("consume", "consume", *_BULK, 5),
    row("publish_many", "publish", *_BULK, 5),
    bare_client_row(sqs, bare_clients.Sqs, 1_000),
    *special_case_rows(sqs, 2_000),
    row("redrive", "redrive", Run(distant_sqs, redriving, 1_000)),
]
