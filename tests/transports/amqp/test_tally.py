from collections import Counter

import pytest
from pika import BasicProperties

from babelqueue.core.messages import SUSPECT_LAPSES, Action, Settlement
from babelqueue.testing.contract.rig import PATIENCE, QUIET, bodies, envelope
from babelqueue.worker.policy import FATAL_LAPSES
from tests.contract.brokers.amqp import QUORUM
from tests.contract.stage import URN
from tests.support import wait_until

on_each_kind = pytest.mark.parametrize(
    "arguments", [{}, QUORUM | {"x-delivery-limit": 2}], ids=["classic", "quorum"]
)


def send_suspect(stage, channel, body):
    stage.transport.admin.setup(stage.queue, stage.dead.queue)
    channel.basic_publish("", stage.queue, body, BasicProperties(headers={"bq-lapses": 2}))


def lapses_at_each_crash(rig, crashes):
    counts = []
    for _ in range(crashes):
        counts.append(rig.take_one().lapses)
        rig.close()
    return counts


@on_each_kind
def test_only_a_lapse_while_alone_counts_against_a_suspect(stage, arguments):
    stage.broker.replace_queue(stage.queue, arguments)
    sent, alone = stage.rig.fill(10), Counter()
    for _ in range(8):
        first, *others = stage.rig.take(10)
        assert sorted(bodies([first, *others])) == sorted(sent)
        assert max(other.lapses for other in others) <= SUSPECT_LAPSES
        if first.lapses >= SUSPECT_LAPSES:
            assert first.lapses == SUSPECT_LAPSES + alone[first.body]
            alone[first.body] += 1
        stage.rig.close()
    assert alone.total() == 6


def test_a_suspect_that_was_only_prefetched_is_not_blamed(stage, channel, proxy):
    transport = stage.app(url=proxy.url).transport
    suspect = envelope()
    send_suspect(stage, channel, envelope())
    send_suspect(stage, channel, suspect)
    for _ in range(FATAL_LAPSES):
        rig = stage.rig_on(transport)
        wait_until(lambda rig=rig: rig.consumer.reserve(10, QUIET))
        proxy.cut()
        rig.close()
    stage.rig.ack(stage.rig.take_one())
    held = stage.rig.take_one()
    assert (held.body, held.lapses) == (suspect, SUSPECT_LAPSES)


@on_each_kind
def test_each_lapse_of_a_lone_message_counts(stage, arguments):
    stage.broker.replace_queue(stage.queue, arguments)
    stage.rig.fill(1)
    assert lapses_at_each_crash(stage.rig, 6) == [0, 1, 2, 3, 4, 5]


def test_lapses_count_though_the_queue_has_no_room_for_a_copy(stage):
    stage.broker.replace_queue(stage.queue, {"x-max-length": 1, "x-overflow": "reject-publish"})
    stage.rig.hold(1)
    stage.rig.fill(1)
    stage.rig.close()
    assert lapses_at_each_crash(stage.rig, 4) == [2, 3, 4, 5]


def test_a_release_keeps_the_count_and_an_ack_ends_it(stage, channel):
    rig, suspect = stage.rig, envelope()
    send_suspect(stage, channel, suspect)
    assert lapses_at_each_crash(rig, 1) == [2]
    for delay in (0, 0.1):
        held = rig.take_one()
        assert held.lapses == 3
        rig.settle(Settlement(Action.RELEASE, held, delay=delay))
    held = rig.take_one()
    assert held.lapses == 3
    rig.ack(held)
    send_suspect(stage, channel, suspect)
    assert rig.take_one().lapses == 2


def test_a_suspect_is_reserved_by_itself(stage, channel):
    suspect = envelope()
    stage.rig.send(b"before")
    send_suspect(stage, channel, suspect)
    wait_until(lambda: stage.publisher.stats().ready == 2)
    stage.rig.send(b"after")
    batches = []
    while sum(map(len, batches)) < 3:
        batches.append(bodies(stage.rig.consumer.reserve(10, QUIET)))
    assert [suspect] in batches


@pytest.mark.parametrize(
    ("arguments", "count"),
    [({}, 3), (QUORUM, 1), (QUORUM, 3)],
    ids=["classic, three workers", "quorum, one worker", "quorum, three workers"],
)
def test_a_message_that_kills_workers_is_the_only_dead_letter(stage, arguments, count):
    stage.broker.replace_queue(stage.queue, arguments)
    stage.publish(*range(100))
    stage.publisher.publish(URN, {"n": -1, "kills": True})
    stage.publish(*range(100, 200))
    workers = []

    def supervise_until_done():
        if sum(worker.poll() is None for worker in workers) < count:
            workers.append(stage.spawn("work", concurrency=4))
        assert stage.journal("started").count(-1) <= FATAL_LAPSES
        return stage.publisher.stats().dead and len(set(stage.journal("finished"))) == 200

    wait_until(supervise_until_done, timeout=50)
    for worker in workers:
        worker.terminate()
        worker.wait(PATIENCE)
    assert stage.dead_letter()["data"]["n"] == -1
    stage.dead.assert_empty()
