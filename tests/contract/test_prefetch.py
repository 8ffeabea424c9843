"""What a worker holds ahead of its handlers."""

import threading
import time

from tests.contract.programs import URN
from tests.contract.stage import only_on
from tests.support import wait_until

counts_in_flight = only_on(["memory", "sqlite", "postgres", "redis"])


def forty_busy_queues(stage, each):
    queues = [f"{stage.queue}-{n}" for n in range(40)]
    for queue in queues:
        stage.publisher.publish_many(URN, [{}] * each, queue=queue)
    return queues


@counts_in_flight
def test_forty_busy_queues_share_one_bound(stage):
    queues, held, handled = forty_busy_queues(stage, 600), [], []
    app = stage.app(concurrency=4)

    @app.handler(URN)
    def count_now_and_then(data):
        handled.append(data)
        if len(handled) % 100 == 0:
            held.append(app._workers[0].capacity.load)

    assert app.run(queues, max_messages=24_000, timeout=30) == 24_000
    assert 4 < max(held) <= 4 + 1_000


@counts_in_flight
def test_forty_busy_queues_keep_to_the_rate_limit(stage):
    starts = []
    app = stage.app(lambda data: starts.append(time.monotonic()), rate_limit=10, concurrency=40)
    queues, began = forty_busy_queues(stage, 5), time.monotonic()
    app.run(queues, max_messages=15, timeout=30)
    assert all(at - began >= (n - 1) / 10 for n, at in enumerate(sorted(starts)))


@counts_in_flight
def test_a_large_message_in_a_slow_handler_does_not_count_as_prefetch(stage):
    app, gate, held = stage.app(concurrency=4), threading.Event(), []

    @app.handler(URN)
    def handle(data):
        if data:
            gate.wait()
        else:
            held.append(app._workers[0].capacity.load)

    app.publish(URN, {"text": "x" * 3 * 2**20})
    app.publish_many(URN, [{}] * 2_000)
    stage.run(app)
    stage.callback(gate.set)
    wait_until(lambda: len(held) == 2_000)
    assert max(held) > 4
