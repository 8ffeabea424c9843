"""Amazon SQS, on ElasticMQ."""

from benchmarks.brokers import sqs
from benchmarks.measuring import Run
from benchmarks.probes.core import in_bulk
from benchmarks.probes.sqs import requests
from benchmarks.rows.kinds import footprint, off_the_happy_path, pair, row

_BILL = Run(sqs, requests, 5_000, once=True)
_BULK = pair(Run(sqs, in_bulk, 3_000), 300)

ROWS = [
    # The rows that are not timed come first, and warm the server up.
    row("requests to consume", "consume", _BILL, target=0.3, unit=" a message"),
    row("requests to publish_many", "publish", _BILL, target=0.11, unit=" a message"),
    footprint(sqs, 10_000),
    footprint(sqs, 80, 1_000_000),
    row("consume", "consume", *_BULK, 5),
    row("publish_many", "publish", *_BULK, 5),
    *off_the_happy_path(sqs, 2_000),
]
