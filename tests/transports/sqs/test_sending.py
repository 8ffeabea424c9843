import json

import pytest

from babelqueue.exceptions import (
    ConfigurationError,
    InvalidPayloadError,
    MessageTooLargeError,
    PublishError,
    UnsupportedError,
)
from tests.contract.stage import URN
from tests.transports.sqs.tools import number_in

SEND = "send_message_batch"


def numbered(count):
    return [{"n": n} for n in range(count)]


@pytest.mark.parametrize("server", ["sqs", "moto"])
def test_the_envelope_is_repeated_in_attributes(stage, broker):
    message_id = stage.publisher.publish(URN, {}, trace_id="t-1", headers={"tenant": "żółć"})
    url = broker.queue_url(stage.queue)
    answer = broker.client.receive_message(QueueUrl=url, MessageAttributeNames=["All"])
    (message,) = answer["Messages"]
    attributes = message["MessageAttributes"].items()
    assert {name: (a["DataType"], a["StringValue"]) for name, a in attributes} == {
        "bq-job": ("String", URN),
        "bq-trace-id": ("String", "t-1"),
        "bq-message-id": ("String", message_id),
        "bq-source-lang": ("String", "python"),
        "bq-schema-version": ("Number", "1"),
        "bq-created-at": ("Number", str(json.loads(message["Body"])["meta"]["created_at"])),
        "tenant": ("String", "żółć"),
    }


def test_only_the_entries_that_failed_are_sent_again(stage, spied, spy):
    failures = {3: False, 14: False}
    spy.fails = lambda operation, entry: failures.pop(number_in(entry), None)
    spied.publish_many(URN, numbered(20))
    assert sorted(map(number_in, spy.entries(SEND))) == sorted([*range(20), 3, 14])
    assert stage.take_numbers(20) == list(range(20))


def test_entries_that_keep_failing_are_named(stage, spied, spy):
    spy.fails = lambda operation, entry: {3: True, 14: False}.get(number_in(entry))
    with pytest.raises(PublishError) as raised:
        spied.publish_many(URN, numbered(20))
    assert raised.value.unconfirmed == [3, 14]
    assert stage.take_numbers(18) == sorted(set(range(20)) - {3, 14})


def test_batches_keep_to_the_total_size(stage, spied, spy):
    spied.publish_many(URN, [{"n": n, "text": "ż" * 150_000} for n in range(4)])
    assert sorted(len(request["Entries"]) for request in spy.requests(SEND)) == [1, 3]
    assert stage.take_numbers(4) == list(range(4))


def test_characters_that_sqs_forbids_are_escaped(stage, spied):
    data = {"\ufffe": "\\\uffff\x00"}
    spied.publish("urn:test:\uffff", data)
    assert json.loads(stage.rig.take_one().body)["data"] == data


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"headers": dict.fromkeys("abcde", "x")}, ConfigurationError),
        ({"headers": {"empty": ""}}, ConfigurationError),
        ({"headers": {"bell": "\a"}}, ConfigurationError),
        ({"headers": {"AWS.trace": "x"}}, ConfigurationError),
        ({"headers": {"bq-job": "x"}}, ConfigurationError),
        ({"headers": {"long": "x" * 2**20}}, MessageTooLargeError),
        ({"meta": {"grows": "\uffff" * 200_000}}, MessageTooLargeError),
        ({"queue": "orders.eu"}, ConfigurationError),
        ({"queue": "orders.fifo"}, ConfigurationError),
        ({"delay": 901}, UnsupportedError),
        ({"key": "customer-7"}, UnsupportedError),
    ],
)
def test_what_aws_would_refuse_is_refused_before_any_request(spied, spy, options, error):
    with pytest.raises(error):
        spied.publish(URN, {}, **options)
    assert spy.calls == []


@pytest.mark.parametrize("body", [b"", b"\xff", b"\x00", "not json \uffff"])
def test_a_body_that_sqs_cannot_carry_is_refused(stage, body):
    with pytest.raises(InvalidPayloadError):
        stage.transport.publish(stage.queue, body)


def test_a_delay_is_rounded_up_to_whole_seconds(spied, spy):
    spied.transport.publish(spied.queue, "{}", delay_seconds=899.1)
    assert spy.entries(SEND)[0]["DelaySeconds"] == 900


def test_a_backlog_takes_few_requests(stage, spied, spy):
    count, rig = 1_000, stage.rig_on(spied.transport)
    spied.publish_many(URN, numbered(count))
    assert len(spy.calls) <= 0.11 * count
    spy.calls.clear()
    for _ in range(count // 100):
        rig.ack(*rig.take(100))
    assert len(spy.calls) <= 0.3 * count
