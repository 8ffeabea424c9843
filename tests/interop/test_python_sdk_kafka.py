"""What is particular to sharing a Kafka topic with the published Python SDK."""

from contextlib import closing

import pytest

from babelqueue import EnvelopeCodec
from babelqueue.exceptions import TransportError
from tests.interop.driver import URN, connect, open_app
from tests.support import wait_until

HEADERS = {"tenant": "acme"}


@pytest.fixture
def broker_name():
    return "kafka"


def test_each_reinjects_the_others_delayed_publish(pair, queue):
    one, other = pair
    envelope = EnvelopeCodec.make(URN, {"id": 2**63 - 1}, queue=queue)
    one.run("publish_delayed", body=EnvelopeCodec.encode(envelope), delay=150)
    assert other.run("reinject") == 1
    assert other.run("work") == [{**envelope, "headers": {}}]


def test_their_reinjector_keeps_our_headers(ours, theirs):
    ours.run("publish", payloads=[{}], headers=HEADERS)
    ours.run("work", fails=True)
    theirs.run("reinject")
    [message] = ours.run("work")
    assert (message["attempts"], message["headers"]) == (1, HEADERS)


def test_they_neither_send_nor_see_headers(pair):
    producer, consumer = pair
    producer.run("publish", payloads=[{}], headers=HEADERS)
    [message] = consumer.run("work")
    assert message["headers"] == {}


def test_their_retry_keeps_the_key_and_drops_the_headers(ours, theirs, queue):
    with open_app(**ours.place) as app:
        app.publish(URN, {}, key="customer-7", headers=HEADERS)
    theirs.run("work", fails=True)
    ours.run("reinject")
    with connect(**ours.place["connection"]) as kafka, closing(kafka.open(queue)) as consumer:
        [delivery] = wait_until(lambda: consumer.reserve(1, 1))
        assert (delivery.key, delivery.headers, delivery.attempts) == (b"customer-7", {}, 1)


def test_they_take_over_our_retry_in_place_and_count_its_attempts_afresh(ours, theirs):
    ours.configure(retry_tiers_ms=None)
    ids = ours.run("publish", payloads=[{}])
    ours.run("work", fails=True)
    [message] = theirs.run("work")
    assert ([message["meta"]["id"]], message["attempts"]) == (ids, 0)


def test_joining_their_group_with_another_strategy_says_what_to_do(ours, theirs, queue, tmp_path):
    log = tmp_path / "theirs"
    ours.configure(**{"partition.assignment.strategy": "cooperative-sticky"})
    ours.run("publish", payloads=[{}])
    with theirs.serving(log), connect(**ours.place["connection"]) as transport:
        wait_until(log.read_text)
        with pytest.raises(TransportError, match=r"protocol=consumer.*assignment\.strategy"):
            transport.pop(queue, 20)
