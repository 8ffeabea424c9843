"""A publish that returns has arrived, and one that cannot arrive says so."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue.core.features import Feature
from babelqueue.exceptions import (
    InvalidPayloadError,
    MessageTooLargeError,
    PublishError,
    TransportError,
)
from babelqueue.testing.contract.rig import PATIENCE, QUIET, bodies, envelope, ids
from tests.contract.stage import URN, across_processes, over_a_network


@across_processes
def test_a_process_that_exits_at_once_loses_nothing(stage):
    assert stage.spawn("publish_and_vanish").wait(PATIENCE) == 0
    assert stage.take_numbers(70) == list(range(70))


def test_eight_threads_publish_each_message_once(stage):
    with ThreadPoolExecutor(8) as pool:
        sent = list(pool.map(lambda n: stage.publisher.publish(URN, {"n": n}), range(800)))
    assert len(set(sent)) == 800
    assert ids(stage.rig.take(800)) == sorted(sent)
    assert stage.rig.consumer.reserve(1, 0.1) == []


@across_processes
def test_parent_and_child_both_publish_after_a_fork(stage):
    assert stage.spawn("publish_around_a_fork").wait(PATIENCE) == 0
    assert len(set(ids(stage.rig.take(202)))) == 202
    assert stage.rig.consumer.reserve(1, 0.1) == []


@across_processes
def test_a_child_that_closes_its_app_leaves_the_parent_its_lease(stage):
    stage.publish("parent")
    assert stage.spawn("fork_while_holding").wait(PATIENCE) == 0
    assert stage.take_numbers(1) == ["child"]
    assert stage.rig.consumer.reserve(1, QUIET) == []


@over_a_network
def test_a_publisher_whose_idle_connection_was_closed_just_works(stage, proxy, proxied_url):
    app = stage.app(url=proxied_url)
    for n in range(3):
        app.publish(URN, {"n": n})
        proxy.cut()
    assert stage.take_numbers(3) == [0, 1, 2]
    assert stage.rig.consumer.reserve(1, 0.1) == []


@over_a_network
def test_a_publisher_just_works_after_the_broker_restarts(private_stage, private_server):
    private_stage.publish(1)
    private_server.restart()
    private_stage.publish(2)
    assert private_stage.take_numbers(2) == [1, 2]


@over_a_network
def test_publishing_to_a_stopped_broker_raises(private_stage, private_server):
    private_stage.publish(1)
    private_server.stop()
    with pytest.raises(PublishError) as raised:
        private_stage.publish(2, 3)
    assert raised.value.unconfirmed == [0, 1]
    private_stage.publisher.close()


@over_a_network
@pytest.mark.parametrize("connected", [False, True], ids=["new", "connected"])
def test_publishing_to_a_silent_broker_raises_and_close_returns(
    stage, proxy, proxied_url, connected
):
    app = stage.app(url=proxied_url)
    if connected:
        app.publish(URN, {"n": 1})
    proxy.silence()
    with pytest.raises(PublishError) as raised:
        app.publish(URN, {"n": 2})
    assert raised.value.unconfirmed == [0]
    app.close()


@across_processes
def test_a_refused_publish_raises_and_the_next_one_works(stage):
    stage.rig.assert_empty()
    stage.rig.close()
    with stage.broker.refusing_writes(stage.queue), pytest.raises(TransportError):
        stage.publish(1)
    stage.publish(2)
    assert stage.take_numbers(1) == [2]


@over_a_network
def test_a_publish_to_a_deleted_queue_raises_or_can_be_consumed(stage):
    stage.publish(1)
    stage.broker.delete_queue(stage.queue)
    try:
        stage.publish(2)
    except PublishError as error:
        assert stage.queue in str(error)
    else:
        assert stage.take_numbers(1) == [2]


@across_processes
def test_a_batch_that_fails_in_part_names_just_what_did_not_arrive(stage):
    stage.rig.assert_empty()
    batch = [rig.outgoing(envelope(n)) for n, rig in enumerate([stage.rig, stage.dead] * 3)]
    with stage.broker.refusing_writes(stage.dead.queue), pytest.raises(TransportError) as raised:
        stage.transport.send(batch)
    # The embedded queue commits all of a batch or none.
    unconfirmed = (
        range(6)
        if Feature.ATOMIC_BATCHES in stage.transport.traits.features
        else raised.value.unconfirmed
    )
    assert {1, 3, 5} <= set(unconfirmed)
    arrived = [message.body for at, message in enumerate(batch) if at not in unconfirmed]
    stage.rig.assert_same(bodies(stage.rig.take(len(arrived))), arrived)
    assert stage.rig.consumer.reserve(1, QUIET) == []


def assert_nothing_was_sent(stage):
    stage.publish("next")
    assert stage.take_numbers(1) == ["next"]
    assert stage.rig.consumer.reserve(1, QUIET) == []


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ({"price": math.nan}, "/data/price"),
        ({"prices": [1, -math.inf]}, "/data/prices/1"),
        ({"name": "\udc80"}, "/data/name"),
        ([1, 2], "JSON object"),
    ],
    ids=["nan", "infinity", "lone surrogate", "list"],
)
def test_a_bad_payload_is_refused_by_name_before_anything_is_sent(stage, data, named):
    with pytest.raises(InvalidPayloadError, match=named):
        stage.publisher.publish(URN, data)
    assert_nothing_was_sent(stage)


def test_an_oversized_message_is_refused_with_the_limit(stage):
    limit = stage.transport.traits.max_message_bytes
    with pytest.raises(MessageTooLargeError, match=f"{limit:,}"):
        stage.publisher.publish(URN, {"text": "x" * limit})
    assert_nothing_was_sent(stage)
