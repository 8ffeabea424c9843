"""An app with no settings, on every broker."""

import json
import threading

import pytest

from babelqueue import BabelQueue
from tests.support import wait_until

DEFAULTS = {"max_attempts": 10, "retry_backoff": None}


def test_jobs_wait_out_an_outage_of_what_their_handler_needs(stage):
    failures, handled = [], set()

    def needs_a_database(data):
        if len(failures) < 40:
            failures.append(data["n"])
            raise ConnectionError("the database is down")
        handled.add(data["n"])

    stage.publish(*range(20))
    stage.work(needs_a_database, **DEFAULTS)
    wait_until(lambda: len(handled) == 20, timeout=60)
    assert not stage.publisher.stats().dead


def test_a_new_urn_waits_for_a_new_worker(stage):
    retried, handled = [], []
    old = BabelQueue(transport=stage.transport, queue=stage.queue)
    old.register("urn:test:old", handled.append)
    old.on("retried")(lambda event: (retried.append(event.delay), old.stop()))
    stage.publish(1)
    old.run()
    stage.work(handled.append, **DEFAULTS)
    wait_until(lambda: handled == [{"n": 1}], timeout=60)
    assert 0.75 <= retried[0] <= 1


@pytest.mark.parametrize("ending", ["interrupt", "no time to finish"])
def test_what_an_abrupt_end_gives_back_keeps_its_order(stage, ending):
    if not stage.broker.ordered:
        pytest.skip("this broker keeps no order")
    gate, started = stage.gate(), []

    def handler(data):
        started.append(data["n"])
        if data["n"] >= 100:
            if ending == "interrupt":
                raise KeyboardInterrupt
            app.stop()
            gate.wait()

    stage.publish(*range(150))
    if ending == "interrupt":
        app = stage.app(handler)
        with pytest.raises(KeyboardInterrupt):
            app.run()
    else:
        app = stage.app(handler, shutdown_timeout=0, concurrency=8)
        app.run()
    left = [json.loads(held.body)["data"]["n"] for held in stage.rig.take(50)]
    assert left == sorted(left)


def test_a_waiting_pop_does_not_block_an_ack_on_another_queue(stage):
    other, popped = f"{stage.queue}-other", []
    stage.broker.create_queue(other)
    stage.publish(1)
    message = stage.transport.pop(stage.queue, timeout=30)
    waiting = threading.Thread(target=lambda: popped.append(stage.transport.pop(other, 60)))
    waiting.start()
    waiting.join(0.3)
    stage.transport.ack(message)
    stage.transport.publish(other, message.body)
    waiting.join()
    assert popped[0].body == message.body
