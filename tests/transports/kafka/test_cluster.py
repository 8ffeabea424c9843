"""Two brokers, whose settings are not Kafka's defaults."""

import pytest

from babelqueue.core.messages import Action
from babelqueue.redrive import redrive
from babelqueue.testing.contract.rig import envelope
from babelqueue.transports.registry import transport_for
from tests.contract.brokers.kafka import Kafka
from tests.contract.stage import Stage
from tests.servers.kafka import KafkaServer, SecondBroker
from tests.support import wait_until
from tests.transports.kafka.test_consumer import retry


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    first = KafkaServer(tmp_path_factory.mktemp("kafka"))
    first.more_properties = "offset.metadata.max.bytes=1024"  # as on Azure Event Hubs
    with first, SecondBroker(tmp_path_factory.mktemp("kafka"), first):
        cluster = Kafka(first.url)
        wait_until(lambda: len(cluster.admin().list_topics().brokers) == 2)
        yield cluster


@pytest.fixture
def stage(cluster, queue, tmp_path):
    with Stage(cluster, queue, 10, tmp_path) as stage:
        yield stage


@pytest.mark.parametrize("by_setup", [True, False])
def test_topics_that_we_create_have_their_work_topics_replicas(cluster, stage, by_setup):
    topic = f"{stage.queue}-replicated"
    cluster.create_queue(topic, "replicas=2")
    cluster.delete_queue(f"{topic}.dlq")
    transport = stage.enter_context(transport_for(f"{stage.url}&retry_tiers_ms=5,10"))
    if by_setup:
        transport.admin.setup(topic, f"{topic}.dlq")
    rig = stage.rig_on(transport).another(topic)
    dead, retried = rig.hold(2)
    rig.settle(rig.settlement(Action.DEAD_LETTER, dead), rig.settlement(Action.RETRY, retried))
    transport.publish_delayed(topic, envelope(), 10)
    wait_until(lambda: redrive(transport, f"{topic}.dlq", to_queue=topic).redriven)

    def replicas():
        topics = cluster.admin().list_topics().topics
        return [len(topics[n].partitions[0].replicas) for n in topics if n.startswith(f"{topic}.")]

    wait_until(lambda: len(replicas()) == 4)
    assert replicas() == [2] * 4


def test_later_records_run_while_more_are_in_backoff_than_a_commit_can_list(stage):
    rig = stage.rig
    rig.settle(*(retry(rig, held, 600 + n) for n, held in enumerate(rig.hold(100))))
    rig.ack(*rig.hold(5))
    rig.consumer.flush()
