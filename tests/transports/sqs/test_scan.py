from itertools import count, islice

import pytest
from botocore.exceptions import ClientError

from babelqueue.exceptions import TransportError
from babelqueue.redrive import redrive
from babelqueue.testing.contract.rig import envelope
from babelqueue.testing.contract.scanning import listed
from babelqueue.transports.registry import transport_for
from tests.contract.test_redrive import record


@pytest.fixture
def fifo():
    return True


@pytest.mark.parametrize("server", ["sqs", "moto"])
def test_a_prompt_redrive_by_another_program_is_not_swallowed_as_a_repeat(stage):
    body = envelope()
    stage.transport.send([stage.rig.outgoing(body, key=b"group")])
    stage.rig.ack(stage.rig.take_one())
    stage.transport.send([stage.dead.outgoing(record(body, stage.queue), key=b"group")])
    with transport_for(stage.url) as operator:
        assert redrive(operator, stage.dead.queue).redriven == 1
    assert [(back.body, back.key) for back in listed(stage.rig)] == [(body, b"group")]


def test_a_redrive_keeps_attributes_that_are_not_text(stage, broker):
    attributes = {
        "signature": {"DataType": "Binary", "BinaryValue": b"\x00\xff"},
        "shard": {"DataType": "Number", "StringValue": "7"},
    }
    broker.client.send_message(
        QueueUrl=broker.queue_url(stage.dead.queue),
        MessageBody=record(envelope(), stage.queue).decode(),
        MessageAttributes=attributes,
        MessageGroupId="group",
        MessageDeduplicationId="1",
    )
    assert redrive(stage.transport, stage.dead.queue).redriven == 1
    url = broker.queue_url(f"{stage.queue}.fifo")
    (back,) = broker.client.receive_message(QueueUrl=url, MessageAttributeNames=["All"])["Messages"]
    assert attributes.items() <= back["MessageAttributes"].items()


def test_a_whole_group_is_redriven_in_order(stage):
    originals = [envelope(number) for number in range(25)]
    stage.dead.send(*(record(body, stage.queue) for body in originals))
    assert redrive(stage.transport, stage.dead.queue).redriven == 25
    for body in originals:
        back = stage.rig.take_one()
        assert back.body == body
        stage.rig.ack(back)


def test_a_listing_warns_of_what_a_group_hides(stage, caplog):
    stage.dead.fill(25)
    assert len(listed(stage.dead)) < 25
    assert "may not have been seen" in caplog.text


@pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"])
def test_empty_polls_do_not_end_a_scan_while_messages_are_counted(stage, spied, spy):
    stage.dead.send(record(envelope(), stage.queue))
    empty = [{}] * 4
    receive = spy.client.receive_message
    spy.receive_message = lambda **asked: empty.pop() if empty else receive(**asked)
    assert redrive(spied.transport, stage.dead.queue, timeout=0).redriven == 1


def test_a_scan_gives_up_on_messages_that_never_come_and_says_so(stage, spied, spy, caplog):
    stage.dead.fill(1)
    spy.receive_message = lambda **asked: {}
    assert redrive(spied.transport, stage.dead.queue, timeout=0).items == []
    assert "about 1 messages" in caplog.text


def test_a_scan_needs_no_permission_to_count(stage, spied, spy):
    stage.dead.send(record(envelope(), stage.queue))
    spy.denied.add("get_queue_attributes")
    assert redrive(spied.transport, stage.dead.queue, timeout=0).redriven == 1


@pytest.mark.parametrize("fifo", [False])
def test_a_backlog_that_is_polled_in_parallel_is_redriven_once(stage, spied, spy):
    originals = [envelope(number) for number in range(80)]
    stage.dead.send(*(record(body, stage.queue) for body in originals))
    assert redrive(spied.transport, stage.dead.queue, max=80).redriven == 80
    assert any(not poll["WaitTimeSeconds"] for poll in spy.requests("receive_message"))
    assert sorted(each["MessageBody"].encode() for each in spy.entries("send_message_batch")) == (
        sorted(originals)
    )
    assert len(spy.entries("delete_message_batch")) == 80


@pytest.mark.parametrize("fifo", [False])
def test_a_listing_receives_no_more_than_it_shows(stage, spied, spy):
    stage.dead.fill(60)
    with spied.transport.admin.scan(stage.dead.queue) as scan:
        assert [len(batch) for batch in islice(scan, 3)] == [10, 10, 10]
    assert len(spy.requests("receive_message")) == 3


@pytest.mark.parametrize("fifo", [False])
def test_when_one_poll_fails_what_the_others_received_is_given_back(stage, spied, spy):
    stage.dead.send(*(record(envelope(number), stage.queue) for number in range(40)))
    polls = count()

    def receive(**asked):
        if next(polls) == 1:
            raise ClientError({"Error": {"Code": "InternalError"}}, "receive_message")
        return spy.client.receive_message(**asked)

    spy.receive_message = receive
    with pytest.raises(TransportError, match="InternalError"):
        redrive(spied.transport, stage.dead.queue)
    counts = stage.transport.admin.count(stage.dead.queue)
    assert (counts.ready, counts.in_flight) == (30, 0)
