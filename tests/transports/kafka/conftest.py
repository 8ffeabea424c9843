import threading
from contextlib import closing
from urllib.parse import urlencode

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from babelqueue.kafka_retry import RetryReinjector
from babelqueue.testing.contract.rig import LONG_LEASE
from tests.contract.brokers.kafka import Kafka
from tests.contract.stage import Stage
from tests.support import wait_until


class Cluster(Kafka):
    """The broker with more URL options, and bare clients to look at it from outside."""

    def __init__(self, address, options):
        super().__init__(address)
        self._options = options
        self.bare = {"bootstrap.servers": address.removeprefix("kafka://"), "log_level": 0}

    def options(self, lease):
        return super().options(lease) | self._options

    def create_queue(self, queue):
        super().create_queue(queue, urlencode(self._options))

    def write(self, topic, *values, settings=None, **record):
        producer, errors = Producer(self.bare | (settings or {})), []
        for value in values:
            producer.produce(topic, value, on_delivery=lambda e, _: errors.append(e), **record)
        producer.flush()
        assert errors == [None] * len(values)

    def end_offset(self, topic):
        with closing(Consumer(self.bare | {"group.id": "reader"})) as client:
            return client.get_watermark_offsets(TopicPartition(topic, 0))[1]

    def read(self, topic, count):
        client, records = Consumer(self.bare | {"group.id": "reader"}), []
        numbers = client.list_topics(topic).topics[topic].partitions
        client.assign([TopicPartition(topic, number, 0) for number in numbers])
        wait_until(lambda: records.extend(client.consume(500, 0.05)) or len(records) >= count)
        client.close()
        return records


@pytest.fixture
def options():
    return {}


@pytest.fixture
def lease():
    return LONG_LEASE


@pytest.fixture
def kafka(server_url, options, queue):
    return Cluster(server_url("kafka"), {"reinjector_group_id": f"{queue}-reinjector"} | options)


@pytest.fixture
def stage(kafka, queue, lease, tmp_path):
    with Stage(kafka, queue, lease, tmp_path) as stage:
        yield stage


@pytest.fixture
def reinjector(stage):
    return stage.enter_context(RetryReinjector(stage.url, work_topics=[stage.queue]))


@pytest.fixture
def reinjecting(stage, reinjector):
    thread = threading.Thread(target=reinjector.run)
    thread.start()
    stage.callback(thread.join)
    stage.callback(reinjector.stop)
