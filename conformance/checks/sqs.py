"""Checks that run the SQS transport on a client that records its requests and sends none."""

import time
from typing import Any

from babelqueue import BabelQueueError
from babelqueue.sqs_transport import SqsTransport
from conformance.case import Case, compare
from conformance.checks.worker import QUEUE, body_with, consume, worker_options

_Reply = dict[str, Any]


def projection(case: Case) -> None:
    body, client = case.body(), _Client()
    with SqsTransport(client=client) as transport:
        transport.publish(QUEUE, body)
    compare("the body", body.decode(), client.sent[0]["MessageBody"])
    case.require("message_attributes", client.sent[0]["MessageAttributes"])


def publish(case: Case) -> None:
    body, client, queue = case.body(), _Client(), case.take("queue", QUEUE)
    delay, headers = case.take("delay", None), case.take("headers", {})
    with SqsTransport(case.take("url", "sqs://"), client=client) as transport:
        try:
            transport.publish(queue, body, delay, headers=headers)
        except BabelQueueError:
            return case.observe(refused=True)
    return case.observe(refused=False, **client.sent[0])


def attempts(case: Case) -> None:
    client = _Client()
    client.hold(body_with(case.take("body_attempts")), {}, case.take("approximate_receive_count"))
    with SqsTransport(client=client) as transport:
        case.require("expected_attempts", *consume(transport, QUEUE)["attempts"])


def deliver(case: Case) -> None:
    client = _Client()
    client.hold(case.body(), case.take("attributes", {}), case.take("receive_count", "1"))
    with SqsTransport(case.take("url", "sqs://"), client=client) as transport:
        seen = consume(transport, case.take("queue", QUEUE), **worker_options(case))
    case.observe(**seen, sent=client.sent, deleted=client.deleted, visibility=client.visibility)


class _Client:
    """As much of boto3's client as the transport calls. A queue's URL is its name."""

    def __init__(self) -> None:
        self.sent: list[dict[str, Any]] = []
        self.deleted = False
        self.visibility: list[int] = []
        self._waiting: list[dict[str, Any]] = []

    def hold(self, body: bytes, attributes: dict[str, Any], receive_count: str | None) -> None:
        system = {} if receive_count is None else {"ApproximateReceiveCount": receive_count}
        message = {"MessageId": "1", "ReceiptHandle": "1", "Body": body.decode()}
        self._waiting.append(message | {"Attributes": system, "MessageAttributes": attributes})

    def get_queue_url(self, QueueName: str) -> _Reply:
        return {"QueueUrl": QueueName}

    def receive_message(self, **_: Any) -> _Reply:
        try:
            return {"Messages": [self._waiting.pop()]}
        except IndexError:
            time.sleep(0.01)  # In place of a long poll.
            return {}

    def send_message_batch(self, QueueUrl: str, Entries: list[dict[str, Any]]) -> _Reply:
        defaults = {"MessageAttributes": {}, "DelaySeconds": 0}
        defaults |= dict.fromkeys(("MessageGroupId", "MessageDeduplicationId"))
        for entry in Entries:
            body = entry["MessageBody"].encode()
            self.sent.append(defaults | entry | {"queue": QueueUrl, "MessageBody": body})
        return _accepted(Entries)

    def delete_message_batch(self, QueueUrl: str, Entries: list[dict[str, Any]]) -> _Reply:
        self.deleted = True
        return _accepted(Entries)

    def change_message_visibility_batch(
        self, QueueUrl: str, Entries: list[dict[str, Any]]
    ) -> _Reply:
        self.visibility += [entry["VisibilityTimeout"] for entry in Entries]
        return _accepted(Entries)


def _accepted(entries: list[dict[str, Any]]) -> _Reply:
    return {"Successful": [{"Id": entry["Id"]} for entry in entries]}
