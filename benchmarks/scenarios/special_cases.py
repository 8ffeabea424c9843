"""Off the happy path: busy handlers, failures, poison, redrive and many queues."""

import time
from itertools import islice
from typing import Any

from benchmarks.drivers.base import URN, Data
from benchmarks.scenarios.workload import Workload

ATTEMPTS = 3
QUEUES = 10


def busy(work: Workload) -> None:
    def handler(data: Data, meta: Any) -> None:
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        work.record_arrival(data, meta)

    work.fill()
    with work.timed("consume"):
        work.drain(handler)


def idempotent(work: Workload) -> None:
    from babelqueue.idempotency import RedisStore, SqliteStore, wrap

    url = work.driver.url
    work.fill()
    store = SqliteStore(url) if url.startswith("sqlite:") else RedisStore(url)
    with store, work.timed("consume"):
        work.drain(wrap(store, work.record_arrival))


def failing(work: Workload) -> None:
    """Each message uses all its attempts, and is dead-lettered."""

    def handler(data: Data, meta: Any) -> None:
        work.record_arrival(data, meta)
        raise ValueError("out of stock")

    work.fill()
    # With no backoff, or the rate would only show how long retries wait.
    _dead_letter_all(work, ATTEMPTS * work.count, handler, max_attempts=ATTEMPTS, retry_backoff=0)
    work.expect_all(work.arrivals.count(ATTEMPTS), f"ran {ATTEMPTS} times")


def poison(work: Workload) -> None:
    bodies = (f"not JSON {data}" for data in work.payloads())
    work.driver.publish_raw(work.driver.queue, bodies)
    # The published SDK takes poison for an unknown URN, and by default would retry it.
    _dead_letter_all(work, work.count, work.record_arrival, on_unknown_urn="dead_letter")


def _dead_letter_all(work: Workload, deliveries: int, handler: Any, **options: Any) -> None:
    driver = work.driver
    driver.app = driver.make_app(dead_letter=True, **options)
    with work.timed("consume"):
        driver.consume(deliveries, handler)
    work.expect_all(driver.depth(driver.dead_letter_queue()), "were dead-lettered")


def redriving(work: Workload) -> None:
    from babelqueue import EnvelopeCodec
    from babelqueue.dead_letter import annotate
    from babelqueue.redrive import redrive

    queue, dlq = work.driver.queue, work.driver.dead_letter_queue()
    envelopes = (EnvelopeCodec.make(URN, data, queue=queue) for data in work.payloads())
    letters = (annotate(each, "failed", queue, ATTEMPTS, error="no stock") for each in envelopes)
    while batch := list(islice(letters, 10_000)):
        work.driver.publish_raw(dlq, map(EnvelopeCodec.encode, batch))
    with work.timed("redrive"):
        # With `max`, nobody waits to learn that the queue is empty.
        redrive(work.driver.app.transport, dlq, max=work.count)
    work.expect_all(work.driver.depth(queue), "were redriven")


def many_queues(work: Workload) -> None:
    app, payloads = work.driver.app, list(work.payloads())
    queues = [f"{work.driver.queue}-{n}" for n in range(QUEUES)]
    for n, queue in enumerate(queues):
        app.publish_many(URN, payloads[n::QUEUES], queue=queue)
    app.register(URN, work.record_arrival)
    with work.timed("consume"):
        app.consume(queues, max_messages=work.count)
    work.expect_each_once()
