import json
import logging
import time
import tracemalloc

import pytest
from pika import BasicProperties
from pika.channel import Channel
from pika.frame import Method
from pika.spec import Basic

from babelqueue.core.context import current_call
from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import ConsumerLostError
from babelqueue.pika_transport import PikaTransport
from babelqueue.testing.contract.rig import QUIET, bodies, envelope, ids
from babelqueue.transports.amqp.consumer import IDLE_SECONDS
from tests.contract.brokers.amqp import QUORUM
from tests.contract.stage import URN, fail
from tests.support import wait_until

on_each_kind = pytest.mark.parametrize(
    "arguments", [{}, QUORUM, {"x-max-priority": 5}], ids=["classic", "quorum", "priority"]
)


@on_each_kind
def test_an_existing_queue_is_used_as_it_is(stage, arguments):
    stage.broker.replace_queue(stage.queue, arguments)
    handled = []
    stage.publish(*range(3_000))
    stage.app(lambda data: handled.append(data["n"])).consume(max_messages=3_000, timeout=30)
    assert sorted(handled) == list(range(3_000))
    stage.rig.assert_empty()


@on_each_kind
def test_changing_the_prefetch_loses_and_blames_no_message(stage, arguments):
    stage.broker.replace_queue(stage.queue, arguments)
    sent, received = stage.rig.fill(2_000), []
    for limit in [1, 5, 200, 3, 50, 1, 400, 10] * 2 + [660]:
        held = stage.rig.take(limit)
        stage.rig.ack(*held)
        received += held
    assert sorted(bodies(received)) == sorted(sent)
    if arguments != QUORUM:  # which takes back what a busy broker still had on its way
        assert {delivery.lapses for delivery in received} == {0}


def test_a_quorum_queue_has_a_live_subscription_for_each_held_message(stage, channel):
    """Otherwise a cluster would not redeliver it when the worker's node dies."""
    stage.broker.replace_queue(stage.queue, QUORUM)
    stage.rig.fill(1)
    held, subscription = stage.rig.take_one(), stage.rig.consumer._subscription

    def subscribers():
        return channel.queue_declare(stage.queue, passive=True).method.consumer_count

    # Once it has been idle for a moment, the consumer ends its subscription.
    wait_until(lambda: subscription.claim() == 1 and subscription.revived and subscribers() == 1)
    sent = stage.rig.fill(3)
    stage.rig.ack(held)
    wait_until(lambda: subscribers() == 0)
    assert not subscription.arrivals
    rest = stage.rig.another().take(3)
    assert (bodies(rest), {each.lapses for each in rest}) == (sent, {0})


def test_releases_never_reach_the_delivery_limit_of_a_quorum_queue(stage):
    stage.broker.replace_queue(stage.queue, QUORUM | {"x-delivery-limit": 2})
    sent = stage.rig.fill(1)
    for _ in range(6):
        held = stage.rig.take_one()
        assert ([held.body], held.lapses) == (sent, 0)
        stage.rig.settle(Settlement(Action.RELEASE, held))
        stage.rig.close()


def test_a_retry_keeps_its_priority(stage, channel):
    rig = stage.rig
    stage.broker.replace_queue(stage.queue, {"x-max-priority": 5})
    channel.basic_publish("", stage.queue, b"urgent", BasicProperties(priority=5))
    held = rig.take_one()
    rig.settle(Settlement(Action.RETRY, held, rig.outgoing(b"again", delay=0.1)))
    assert rig.take_one().receipt.properties.priority == 5


def test_what_an_idle_consumer_prefetched_goes_to_another_unblamed(stage):
    assert stage.rig.consumer.reserve(10, QUIET) == []
    sent = stage.rig.fill(5)
    taken = stage.rig.another().take(5)
    assert sorted(bodies(taken)) == sorted(sent)
    assert {delivery.lapses for delivery in taken} == {0}


def test_large_messages_behind_small_ones_do_not_flood_the_consumer(stage):
    rig = stage.rig
    rig.fill(100)
    large = rig.fill(80, padding=2**20)
    tracemalloc.start()
    try:
        small, received = rig.take(100), []
        while len(received) < len(large):
            for held in rig.consumer.reserve(200, QUIET):
                received += ids([held])
                rig.ack(held)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    rig.ack(*small)
    assert peak < 40 * 2**20
    assert sorted(received) == ids(map(rig.outgoing, large))


def test_more_can_be_held_than_is_prefetched(stage):
    stage.rig.fill(12, padding=2**20)
    stage.rig.ack(*stage.rig.take(12))
    stage.rig.assert_empty()


def test_a_release_into_a_full_queue_loses_nothing(stage):
    rig = stage.rig
    stage.broker.replace_queue(stage.queue, {"x-max-length": 1, "x-overflow": "reject-publish"})
    (first,) = rig.hold(1)
    (second,) = rig.fill(1)
    rig.settle(Settlement(Action.RELEASE, first))
    rig.close()
    assert ids(rig.take(2)) == ids([first, rig.outgoing(second)])


def test_a_refused_retry_keeps_the_original_while_others_flow(stage, caplog):
    # The tenth attempt makes the body one byte too long for the queue.
    doomed = envelope(padding=1_000).replace(b'"attempts":0', b'"attempts":9')
    limit = {"x-max-length-bytes": len(doomed), "x-overflow": "reject-publish"}
    stage.broker.replace_queue(stage.queue, limit)
    stage.rig.send(doomed)  # No handler knows it, so it fails.
    handled = []
    stop = stage.work(lambda data: handled.append(data), max_attempts=20)
    wait_until(lambda: f"could not write to {stage.queue!r}" in caplog.text)
    stage.assert_consumes(handled)
    stop()
    assert "length limit" in caplog.text
    assert caplog.text.count("could not write") < 20
    assert stage.rig.take_one().body == doomed
    stage.dead.assert_empty()


def test_a_refused_retry_is_written_once_there_is_room(stage):
    rig = stage.rig
    stage.broker.replace_queue(stage.queue, {"x-max-length": 1, "x-overflow": "reject-publish"})
    (held,) = rig.hold(1)
    rig.send(b"fills it")
    retry = Settlement(Action.RETRY, held, rig.outgoing(b"again"))
    (failure,) = rig.consumer.settle([retry])
    assert "length limit" in str(failure.error)
    rig.ack(rig.take_one())
    rig.settle(retry)
    assert rig.take_one().body == b"again"
    rig.assert_empty()


def test_a_receipt_is_never_sent_on_a_later_connection(stage, proxy, monkeypatch):
    acks, started, basic_ack = [], [], Channel.basic_ack

    def note(channel, tag, multiple=False):
        acks.append((tag, multiple))
        basic_ack(channel, tag, multiple)

    def handler(data):
        started.append(current_call.get().delivery.receipt.tag)
        if data["n"] == "slow":
            gates[len(started) - 1].wait()

    monkeypatch.setattr(Channel, "basic_ack", note)
    stage.work(handler, url=proxy.url, concurrency=2)
    gates = stage.gate(), stage.gate()
    stage.publish("slow")
    wait_until(lambda: started)
    proxy.cut()
    wait_until(lambda: len(started) == 2)
    acks.clear()
    gates[0].set()
    stage.publish("quick")
    wait_until(lambda: acks)
    assert acks == [(started[2], False)]


def test_a_holder_that_was_cut_off_writes_no_copy(stage, proxy):
    stage.rig.hold(1)
    rig = stage.rig_on(stage.enter_context(PikaTransport(f"{proxy.url}?socket_timeout=2")))
    assert rig.consumer.reserve(5, 0.05) == []
    stage.rig.close()
    wait_until(lambda: rig.consumer._subscription.arrivals or stage.publisher.stats().ready)
    proxy.silence()
    proxy.restore()
    with pytest.raises(ConsumerLostError):
        wait_until(lambda: rig.consumer.reserve(5, QUIET))
    proxy.cut()
    stage.rig.take_one()
    stage.rig.assert_empty()


def test_a_deleted_queue_loses_its_consumer(stage):
    (held,) = stage.rig.hold(1)
    stage.broker.delete_queue(stage.queue)
    with pytest.raises(ConsumerLostError, match=stage.queue):
        wait_until(lambda: stage.rig.consumer.reserve(2, QUIET))
    with pytest.raises(ConsumerLostError):
        stage.rig.ack(held)


def test_a_handler_that_always_passes_the_consumer_timeout_is_dead_lettered(start_private):
    server, stage = start_private(advanced="{consumer_timeout, 500}, {channel_tick_interval, 100}")
    runs = []

    def outlast(data):
        runs.append(data)
        wait_until(lambda: server.log.read_text().count("has timed out") >= len(runs))

    stage.publish(1)
    stage.work(outlast)
    wait_until(lambda: stage.publisher.stats().dead)
    assert "stalled" in stage.dead_letter()["dead_letter"]["error"]
    assert len(runs) == 5


@pytest.mark.parametrize("arguments", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_single_active_consumer_queue_has_one_worker_until_it_stops(
    stage, monkeypatch, arguments
):
    others = {"x-dead-letter-exchange": "", "x-max-length": 1_000}
    stage.broker.replace_queue(stage.queue, arguments | others | {"x-single-active-consumer": True})
    first, second, subscribed, basic_consume = [], [], [], Channel.basic_consume

    def handle(data):
        first.append(data["n"])
        if data["n"] == 100:
            time.sleep(4 * IDLE_SECONDS)

    def subscribe(channel, *arguments):
        return basic_consume(channel, *arguments, callback=subscribed.append)

    monkeypatch.setattr(Channel, "basic_consume", subscribe)
    stop = stage.work(handle, url=stage.url)
    wait_until(lambda: subscribed)
    stage.work(lambda data: second.append(data["n"]), url=stage.url)
    wait_until(lambda: len(subscribed) >= 2)
    stage.publish(*range(200))
    wait_until(lambda: len(first + second) == 200)
    assert (first, second) == (list(range(200)), [])
    stop()
    stage.publish("next")
    wait_until(lambda: second == ["next"])


@pytest.mark.parametrize(("in_body", "in_header"), [(0, 2), (2, 0), (2, 2), (2, 1), (2, "many")])
def test_the_greater_of_the_two_counts_of_attempts_is_taken(stage, channel, in_body, in_header):
    runs = []
    stage.transport.admin.setup(stage.queue, stage.dead.queue)
    body = json.loads(envelope()) | {"job": URN, "attempts": in_body}
    properties = BasicProperties(headers={"x-attempts": in_header})
    channel.basic_publish("", stage.queue, json.dumps(body), properties)
    stage.work(lambda data: fail(runs.append(data)), max_attempts=4, retry_backoff=0)
    assert stage.dead_letter()["dead_letter"]["attempts"] == 4
    assert len(runs) == 2


def test_a_consumer_timeout_that_arrives_as_a_cancel_is_a_lapse(stage):
    (held,) = stage.rig.hold(1)
    subscription = stage.rig.consumer._subscription
    # As RabbitMQ sends it from 4.3 on, leaving the channel open.
    cancel = Method(
        subscription.raw.channel_number, Basic.Cancel(subscription._consumer_tag, nowait=True)
    )
    subscription.connection.ask(
        lambda reply: reply(subscription.connection.raw._process_frame(cancel))
    )
    with pytest.raises(ConsumerLostError, match="consumer_timeout"):
        stage.rig.ack(held)
    stage.rig.close()
    again = stage.rig.take_one()
    assert (again.body, again.lapses) == (held.body, 1)


def test_a_healthy_start_logs_no_warning(stage, caplog):
    stage.broker.replace_queue(stage.queue, QUORUM)
    stage.rig.assert_empty()
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("by_setup", [True, False])
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_new_dead_letter_queue_has_the_type_of_its_work_queue(stage, channel, kind, by_setup):
    rig, arguments = stage.rig, {"x-queue-type": kind}
    stage.broker.replace_queue(stage.queue, arguments)
    if by_setup:
        stage.transport.admin.setup(stage.queue, stage.dead.queue)
    rig.settle(*(rig.settlement(Action.DEAD_LETTER, held) for held in rig.hold(1)))
    # RabbitMQ refuses this if the queue has another type.
    channel.queue_declare(stage.dead.queue, durable=True, arguments=arguments)
    assert len(stage.dead.take(1)) == 1


def test_an_existing_classic_dead_letter_queue_serves_a_quorum_queue(stage):
    rig = stage.rig
    stage.broker.replace_queue(stage.queue, QUORUM)
    stage.broker.replace_queue(stage.dead.queue, {})
    stage.transport.admin.setup(stage.queue, stage.dead.queue)
    rig.settle(*(rig.settlement(Action.DEAD_LETTER, held) for held in rig.hold(1)))
    assert len(stage.dead.take(1)) == 1
