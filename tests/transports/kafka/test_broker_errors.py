"""Requests that the broker answers with an error, on librdkafka's mock cluster."""

from contextlib import closing

import pytest
from confluent_kafka import KafkaError

from babelqueue.core.messages import Action
from babelqueue.exceptions import PublishError, TransportError
from tests.contract.brokers.kafka import Kafka
from tests.contract.stage import Stage
from tests.servers.kafka import MockCluster
from tests.support import wait_until


class Mock(Kafka):
    def create_queue(self, queue):
        """The first write does."""


@pytest.fixture
def cluster():
    with closing(MockCluster()) as cluster:
        yield cluster


@pytest.fixture
def stage(cluster, queue, tmp_path):
    with Stage(Mock(cluster.url), queue, 3, tmp_path) as stage:
        yield stage


def test_a_write_is_repeated_or_reported_and_the_next_one_works(cluster, stage):
    stage.publish(0)
    cluster.fail(
        cluster.PRODUCE,
        KafkaError.NOT_ENOUGH_REPLICAS,
        KafkaError.NOT_LEADER_FOR_PARTITION,
        KafkaError._TRANSPORT,
    )
    stage.publish(1)
    assert stage.publisher.stats().ready == 2
    refusals = [
        KafkaError.INVALID_RECORD,
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER,
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    ]
    for refusal in refusals:
        cluster.fail(cluster.PRODUCE, refusal)
        with pytest.raises(PublishError, match=stage.queue) as raised:
            stage.publish("refused")
        assert raised.value.unconfirmed == [0]
        stage.publish("accepted")
    assert stage.publisher.stats().ready == 2 + len(refusals)


def test_a_worker_outlives_failed_commits_fetches_and_copies(cluster, stage):
    handled = set()
    troubles = {
        20: (cluster.OFFSET_COMMIT, KafkaError.GROUP_AUTHORIZATION_FAILED),
        40: (cluster.OFFSET_COMMIT, KafkaError.REBALANCE_IN_PROGRESS),
        60: (cluster.OFFSET_FETCH, KafkaError.COORDINATOR_LOAD_IN_PROGRESS),
        80: (cluster.FETCH, KafkaError.UNKNOWN_TOPIC_OR_PART),
        100: (cluster.PRODUCE, KafkaError.INVALID_RECORD),
        120: (cluster.OFFSET_COMMIT, KafkaError._TRANSPORT),
    }

    def handler(data):
        if trouble := troubles.pop(data["n"], None):
            cluster.fail(trouble[0], trouble[1], trouble[1])
        handled.add(data["n"])
        assert data["n"] % 20

    stage.publish(*range(140))
    stage.work(handler)
    wait_until(lambda: len(handled) == 140 and not stage.publisher.stats().ready)
    assert stage.publisher.stats().dead == 7


def test_a_worker_that_cannot_commit_writes_no_copy(cluster, stage):
    """Its partition may be another's by now."""
    rig = stage.rig
    (held,) = rig.hold(1)
    burial = rig.settlement(Action.DEAD_LETTER, held)
    cluster.fail(cluster.OFFSET_COMMIT, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 1000)
    (failure,) = rig.consumer.settle([burial])
    assert "grant this user Read on the group" in str(failure.error)
    assert stage.publisher.stats().dead == 0
    cluster.recover(cluster.OFFSET_COMMIT)
    wait_until(lambda: not rig.consumer.settle([burial]))
    assert stage.publisher.stats().dead == 1


def test_little_goes_out_while_commits_fail(cluster, stage):
    """All that is acknowledged and not committed would run again."""
    rig, acknowledged = stage.rig, 0
    rig.transport.send([rig.outgoing(b"x", key=b"one partition")] * 4_000)
    held = rig.take(100)
    cluster.fail(cluster.OFFSET_COMMIT, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 1000)
    with pytest.raises(TransportError):
        while acknowledged < 4_000:
            rig.ack(*held)
            acknowledged += len(held)
            held = rig.consumer.reserve(100, 1)
    assert acknowledged <= 1_000
    cluster.recover(cluster.OFFSET_COMMIT)


def test_a_count_waits_for_a_partition_to_find_its_leader(cluster, stage):
    stage.publish(0)
    cluster.fail(cluster.LIST_OFFSETS, *[KafkaError.NOT_LEADER_FOR_PARTITION] * 6)
    assert stage.publisher.stats().ready == 1


def test_the_last_commit_outlasts_a_rebalance(cluster, stage):
    rig = stage.rig
    held = rig.hold(3)
    cluster.fail(cluster.OFFSET_COMMIT, *[KafkaError.REBALANCE_IN_PROGRESS] * 6)
    rig.ack(*held)
    rig.close()
    assert stage.publisher.stats().ready == 0


def test_a_count_waits_for_the_group_to_find_its_coordinator(cluster, stage):
    stage.publish(0)
    cluster.fail(cluster.OFFSET_FETCH, *[KafkaError.NOT_COORDINATOR] * 4)
    assert stage.publisher.stats().ready == 1
