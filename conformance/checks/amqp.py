"""Checks of the RabbitMQ transport's mapping. None opens a connection."""

from typing import Any

from pika import BasicProperties

from babelqueue.pika_transport import PikaTransport
from babelqueue.transports.amqp.mapping import AmqpMessage, delivery_of, message_of, updated_copy
from conformance.case import Case, compare
from conformance.checks.recording import RecordingTransport
from conformance.checks.worker import QUEUE, work_on, worker_options


def projection(case: Case) -> None:
    body = case.body()
    message = _published(body, {})
    compare("the body", body.decode(), message["body"])
    named = case.take("properties")
    case.require("properties", {name: message["properties"].get(name) for name in named})
    case.require("headers", message["headers"])


def publish(case: Case) -> None:
    case.observe(**_published(case.body(), case.take("headers", {})))


def deliver(case: Case) -> None:
    properties = BasicProperties(headers=case.take("headers", {}))
    delivery = delivery_of(1, False, properties, case.body())
    memory = RecordingTransport()
    memory.imitate(PikaTransport("amqp://broker.invalid"), delivery)
    seen = work_on(delivery.body, memory, **worker_options(case))
    copies = [updated_copy(delivery, each.copy) for each in memory.settlements if each.copy]
    case.observe(**seen, written=list(map(_described, copies)))


def _published(body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    with RecordingTransport() as memory:
        memory.publish(QUEUE, body, headers=headers)
        return _described(message_of(memory.sent[0]))


def _described(message: AmqpMessage) -> dict[str, Any]:
    properties = {k: v for k, v in vars(message.properties).items() if v is not None}
    return {
        "routing_key": message.queue,
        "body": message.body,
        "headers": properties.pop("headers", {}),
        "properties": properties,
    }
