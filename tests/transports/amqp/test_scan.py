from itertools import islice

import pika
import pytest

from babelqueue.core.context import current_call
from babelqueue.exceptions import TransportError
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.testing.contract.scanning import listed
from tests.contract.brokers.amqp import QUORUM
from tests.contract.test_redrive import bury, is_odd, record, run
from tests.support import wait_until


def test_a_redrive_keeps_properties_and_headers_that_are_not_text(stage, channel):
    stage.transport.admin.setup(stage.queue, stage.dead.queue)
    properties = pika.BasicProperties(reply_to="answers", headers={"shard": 7})
    channel.basic_publish("", stage.dead.queue, record(envelope(), stage.queue), properties)
    wait_until(lambda: stage.publisher.stats().dead)
    run(stage)
    back = stage.rig.take_one().receipt.properties
    assert (back.reply_to, back.headers["shard"], back.headers["x-attempts"]) == ("answers", 7, 0)


def test_a_quorum_queue_keeps_what_is_skipped(stage, broker):
    broker.replace_queue(stage.dead.queue, {"x-queue-type": "quorum"})
    _, letters = bury(stage, 20)
    assert run(stage, select=is_odd).redriven == 10
    wait_until(lambda: stage.publisher.stats().dead == 10)
    assert sorted(bodies(listed(stage.dead))) == sorted(letters[::2])


def peek(rig, batches):
    with rig.transport.admin.scan(rig.queue) as scan:
        return [each.body for batch in islice(scan, batches) for each in batch]


@pytest.mark.parametrize("limit", [0, 3])
def test_listing_a_quorum_queue_deletes_nothing_and_keeps_its_order(stage, broker, limit):
    others = {"x-max-length": 100, "x-message-ttl": 600_000, "x-dead-letter-exchange": "none"}
    broker.replace_queue(stage.dead.queue, QUORUM | others | {"x-delivery-limit": limit})
    _, letters = bury(stage, 10)
    for _ in range(6):
        assert peek(stage.dead, 1) == letters[:1]
        assert bodies(listed(stage.dead)) == letters


def test_listing_a_long_quorum_queue_duplicates_nothing(stage, broker):
    broker.replace_queue(stage.dead.queue, QUORUM)
    _, letters = bury(stage, 100)
    with stage.transport.admin.scan(stage.dead.queue) as scan:
        # A cluster that is slow to commit drops the acks beyond so many, when the scan closes.
        assert max(map(len, scan)) <= 32
    assert bodies(listed(stage.dead)) == letters


def test_a_scan_that_lost_its_connection_copies_nothing(stage, broker):
    """The broker has taken its messages back, so each copy would be a duplicate."""
    broker.replace_queue(stage.dead.queue, QUORUM)
    _, letters = bury(stage, 1)
    with stage.transport.admin.scan(stage.dead.queue) as scan:
        (held,) = next(iter(scan))
        scan._connection.close()
        with pytest.raises(TransportError):
            scan.forward({held: stage.rig.outgoing(held.body)}, stage.transport)
    wait_until(lambda: stage.publisher.stats().dead)
    assert bodies(listed(stage.dead)) == letters
    assert stage.publisher.stats().ready == 0


def test_listing_a_quorum_queue_keeps_the_brokers_record_of_a_death(stage, broker, channel):
    broker.replace_queue(stage.dead.queue, QUORUM)
    expiring = {"x-message-ttl": 0, "x-dead-letter-exchange": ""}
    broker.replace_queue(stage.queue, expiring | {"x-dead-letter-routing-key": stage.dead.queue})
    channel.basic_publish("", stage.queue, b"late")
    wait_until(lambda: listed(stage.dead))
    assert stage.dead.take_one().receipt.properties.headers["x-death"][0]["reason"] == "expired"


@pytest.mark.parametrize("arguments", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_peek_is_not_a_lapse_and_a_crash_still_is(stage, arguments):
    rig = stage.rig
    stage.broker.replace_queue(stage.queue, arguments)
    sent = rig.fill(30)
    for batches in 1, 2, 1:
        assert peek(rig, batches)[0] == sent[0]
    held = rig.take(len(sent))
    assert (bodies(held), {each.lapses for each in held}) == (sent, {0})
    rig.close()
    assert len(listed(rig)) == len(sent)
    assert {each.lapses for each in rig.take(len(sent))} == {1}


def test_a_peek_is_not_a_lapse_for_any_of_several_workers(stage):
    lapses = []
    stage.publish(*range(200))
    listed(stage.rig)
    for _ in range(3):
        stage.work(lambda data: lapses.append(current_call.get().delivery.lapses), url=stage.url)
    wait_until(lambda: len(lapses) == 200)
    assert set(lapses) == {0}


def test_a_scan_ends_when_others_take_what_it_counted(stage, channel):
    sent = stage.rig.fill(100)
    with stage.transport.admin.scan(stage.queue) as scan:
        batches = iter(scan)
        seen = next(batches)
        for _ in range(90):
            channel.basic_get(stage.queue, auto_ack=True)
        seen = seen + [each for batch in batches for each in batch]
    assert bodies(seen) == sent[:1] + sent[91:]


def test_large_messages_behind_small_ones_do_not_all_come_in_one_batch(stage):
    sent = stage.rig.fill(5) + stage.rig.fill(80, 100_000)
    with stage.transport.admin.scan(stage.queue) as scan:
        batches = [bodies(batch) for batch in scan]
    assert [body for batch in batches for body in batch] == sent
    assert max(map(len, batches)) < 50
