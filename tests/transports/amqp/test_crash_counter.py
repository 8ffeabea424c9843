import hashlib
import json

import pytest
from pika import BasicProperties

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import TransportError
from babelqueue.testing.contract.rig import PATIENCE, bodies, envelope
from tests.contract.brokers.amqp import QUORUM
from tests.contract.stage import URN, fail
from tests.support import wait_until

on_each_kind = pytest.mark.parametrize(
    "arguments", [{}, QUORUM | {"x-delivery-limit": 2}], ids=["classic", "quorum"]
)


def lapses_at_each_crash(rig, crashes):
    counts = []
    for _ in range(crashes):
        counts.append(rig.take_one().lapses)
        rig.close()
    return counts


@on_each_kind
def test_each_lease_expiry_counts_for_all_that_was_held(stage, arguments):
    stage.broker.replace_queue(stage.queue, arguments)
    sent = stage.rig.fill(10)
    for expiries in range(8):
        held = stage.rig.take(10)
        assert sorted(bodies(held)) == sorted(sent)
        assert {each.lapses for each in held} == {expiries}
        stage.rig.close()


def test_a_message_that_a_full_queue_cannot_count_is_still_dead_lettered(stage):
    stage.broker.replace_queue(stage.queue, {"x-max-length": 1, "x-overflow": "reject-publish"})
    stage.publisher.publish(URN, {"n": -1, "kills": True})
    stage.rig.take_one()
    stage.publish(1)
    stage.rig.close()
    supervise(stage, workers=1, concurrency=4, good=1)


def test_a_count_can_be_raised_lowered_and_cleared(stage):
    first, second = stage.rig.hold(2)
    counter = stage.rig.consumer.crash_counter
    for count in (1, 3, 2, 2, 0):
        counter.write(first, count)
        assert (counter.read(first), counter.read(second)) == (count, 0)


def test_a_release_keeps_the_lease_expiries_and_the_crashes(stage):
    rig = stage.rig
    rig.fill(1)
    assert lapses_at_each_crash(rig, 3) == [0, 1, 2]
    held = rig.take_one()
    rig.consumer.crash_counter.write(held, 2)
    for delay in (0, 0.1):
        rig.settle(Settlement(Action.RELEASE, held, delay=delay))
        rig.close()
        held = rig.take_one()
        assert (held.lapses, rig.consumer.crash_counter.read(held)) == (3, 2)


def test_a_holder_that_lost_its_lease_cannot_change_the_count(stage, proxy):
    rig = stage.rig_on(stage.app(url=proxy.url).transport)
    (held,) = rig.hold(1)
    rig.consumer.crash_counter.write(held, 1)
    proxy.cut()
    again = stage.rig.take_one()
    with pytest.raises(TransportError):
        rig.consumer.crash_counter.write(held, 0)
    assert stage.rig.consumer.crash_counter.read(again) == 1


def test_crashes_that_an_earlier_release_counted_still_count(stage, channel):
    body = envelope()
    digest = hashlib.sha256(stage.queue.encode() + b"\0" + body).hexdigest()
    counts = f"babelqueue.lapses.{digest[:32]}"
    arguments = {"x-queue-type": "classic", "x-expires": 604_800_000}
    channel.queue_declare(counts, durable=True, arguments=arguments)
    for _ in range(3):
        channel.basic_publish("", counts, b"")
    wait_until(lambda: stage.transport.admin.count(counts).ready == 3)
    stage.transport.admin.setup(stage.queue, stage.dead.queue)
    channel.basic_publish("", stage.queue, body, BasicProperties(headers={"bq-lapses": 2}))
    app = stage.app()
    app.register(json.loads(body)["job"], fail)
    stage.run(app)
    assert "died" in stage.dead_letter()["dead_letter"]["error"]
    assert stage.transport.admin.count(counts).ready == 0


def supervise(stage, workers, concurrency, good):
    """Restart workers until the killer, -1, is the only dead letter and the rest are handled."""
    started = []

    def is_done():
        if sum(worker.poll() is None for worker in started) < workers:
            started.append(stage.spawn("work", concurrency=concurrency))
        assert stage.journal("started").count(-1) <= (5 if concurrency == 1 else 8)
        return stage.publisher.stats().dead and len(set(stage.journal("finished"))) == good

    wait_until(is_done, timeout=90)
    for worker in started:
        worker.terminate()
        worker.wait(PATIENCE)
    assert stage.dead_letter()["data"]["n"] == -1
    stage.dead.assert_empty()


@pytest.mark.parametrize(
    ("is_quorum", "workers", "concurrency"),
    [(False, 3, 4), (False, 1, 100), (True, 1, 1), (True, 1, 100), (True, 3, 4)],
)
def test_a_killer_is_the_only_dead_letter(stage, is_quorum, workers, concurrency):
    stage.broker.replace_queue(stage.queue, QUORUM | {"x-delivery-limit": 2} if is_quorum else {})
    stage.publish(*range(100))
    stage.publisher.publish(URN, {"n": -1, "kills": True})
    stage.publish(*range(100, 200))
    supervise(stage, workers, concurrency, good=200)
