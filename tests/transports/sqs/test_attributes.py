"""Messages whose producer used more attributes than our own leave room for."""

import json

import pytest

from babelqueue.exceptions import PublishError
from babelqueue.redrive import redrive
from babelqueue.replay import HEADER_REPLAY_BYPASS
from babelqueue.testing.contract.rig import envelope
from babelqueue.transports.sqs.mapping import MAX_BYTES
from tests.contract.stage import fail
from tests.contract.test_redrive import record

BINARY = {"signature": {"DataType": "Binary", "BinaryValue": b"\x00\xff"}}
VERSION = {"bq-schema-version": {"DataType": "Number", "StringValue": "1"}}


def texts(count, value="x"):
    return {f"own-{n}": {"DataType": "String", "StringValue": value} for n in range(count)}


def send(broker, queue, body, attributes):
    url = broker.queue_url(queue)
    broker.client.send_message(QueueUrl=url, MessageBody=body, MessageAttributes=attributes)


def attributes_in(broker, queue):
    answer = broker.client.receive_message(
        QueueUrl=broker.queue_url(queue), MessageAttributeNames=["All"]
    )
    return answer["Messages"][0]["MessageAttributes"]


def bury(stage, attributes):
    send(stage.broker, stage.dead.queue, record(envelope(), stage.queue).decode(), attributes)


@pytest.mark.parametrize("attributes", [texts(5), texts(10), texts(8) | BINARY | VERSION])
def test_they_survive_a_retry_a_dead_letter_and_a_redrive(stage, broker, spied, spy, attributes):
    send(broker, stage.queue, envelope().decode(), attributes)
    app = stage.app(max_attempts=2, retry_backoff=0)
    app.register(json.loads(envelope())["job"], fail)
    app.consume(max_messages=2, timeout=20)
    assert redrive(spied.transport, stage.dead.queue, timeout=0).redriven == 1
    assert attributes.items() <= attributes_in(broker, stage.queue).items()


def test_the_replay_mark_comes_before_the_envelopes_attributes(stage, broker, spied):
    bury(stage, texts(9) | VERSION)
    assert redrive(spied.transport, stage.dead.queue, bypass=True, timeout=0).redriven == 1
    assert attributes_in(broker, stage.queue).keys() == {*texts(9), HEADER_REPLAY_BYPASS}


def test_a_message_with_no_room_for_the_replay_mark_stays(stage, spied):
    bury(stage, texts(10))
    (item,) = redrive(spied.transport, stage.dead.queue, bypass=True, timeout=0).items
    assert "room for 10 headers" in item.why_skipped
    assert (spied.stats().ready, spied.stats().dead) == (0, 1)


def test_a_binary_attribute_does_not_crowd_out_the_replay_mark(stage, spied):
    bury(stage, texts(9) | BINARY)
    with pytest.raises(PublishError, match="no room for the header"):
        redrive(spied.transport, stage.dead.queue, bypass=True, timeout=0)
    assert (spied.stats().ready, spied.stats().dead) == (0, 1)


def test_a_message_that_fills_the_size_limit_is_redriven(stage, broker, spied):
    attributes = texts(1, "x" * (MAX_BYTES - len(envelope()) - 20))
    send(broker, stage.dead.queue, envelope().decode(), attributes)
    assert redrive(spied.transport, stage.dead.queue, to_queue=stage.queue, timeout=0).redriven == 1
    assert attributes_in(broker, stage.queue) == attributes
