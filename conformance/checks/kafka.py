"""Checks of the Kafka transport's projection and tiers. None opens a connection."""

from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

from confluent_kafka import Message

from babelqueue import BabelQueueError
from babelqueue.core.messages import Action
from babelqueue.kafka_transport import KafkaTransport
from babelqueue.transports.kafka import records
from babelqueue.transports.kafka.tiers import Tiers
from babelqueue.transports.kafka.writer import Writer
from conformance.case import Case, compare
from conformance.checks.recording import RecordingTransport
from conformance.checks.worker import QUEUE, body_with, work_on, worker_options
from conformance.values import body_of

_URL = "kafka://broker.invalid:9092"


def projection(case: Case) -> None:
    body = case.body()
    record = _published(body)
    compare("the value", body.decode(), record["value"])
    case.require("headers", record["headers"])


def publish(case: Case) -> None:
    names = ("headers", "tiers_ms", "delay_ms")
    arguments = {name: case.take(name) for name in names if name in case}
    try:
        record = _published(case.body(), **arguments)
    except BabelQueueError:
        return case.observe(refused=True)
    return case.observe(refused=False, **record)


def attempts(case: Case) -> None:
    stated = case.take("header_attempts")
    headers = {} if stated is None else {"bq-attempts": str(stated)}
    seen = _delivered(body_with(case.take("body_attempts")), headers)
    case.require("expected_attempts", *seen["attempts"])


def deliver(case: Case) -> None:
    headers, tiers_ms = case.take("headers", {}), case.take("tiers_ms", None)
    case.observe(**_delivered(case.body(), headers, _key(case), tiers_ms, **worker_options(case)))


def reinject(case: Case) -> None:
    headers: Any = list(_raw(case.take("headers")).items())
    parked = Message(key=_key(case), value=case.body(), headers=headers)
    case.observe(**_described(records.reinjected(parked, QUEUE)))


def _published(
    body: bytes,
    headers: Mapping[str, str] = {},
    tiers_ms: list[int] | None = None,
    delay_ms: int | None = None,
) -> dict[str, Any]:
    transport = KafkaTransport(_URL, retry_tiers_ms=tiers_ms)
    with patch.object(Writer, "write", return_value={}) as write:
        if delay_ms is None:
            transport.publish(QUEUE, body, headers=headers)
        else:
            transport.publish_delayed(QUEUE, body, delay_ms)
    (record,) = write.call_args.args[0]
    return _described(record)


def _delivered(
    body: bytes,
    headers: Mapping[str, str | None],
    key: bytes | None = None,
    tiers_ms: list[int] | None = None,
    **worker: Any,
) -> dict[str, Any]:
    delivery, memory = records.delivery_of(body, key, {**_raw(headers)}), RecordingTransport()
    memory.imitate(KafkaTransport(_URL, retry_tiers_ms=tiers_ms), delivery)
    seen = work_on(body, memory, **worker)
    (settlement,) = memory.settlements
    if settlement.copy is None:
        return seen | {"copy": None}
    if settlement.action is Action.RETRY and not tiers_ms:  # in place, so nothing is written
        return seen | {"copy": _described(records.copy_of(settlement.copy, delivery))}
    settlement.delivery = delivery
    return seen | {"copy": _described(records.replacement_of(settlement, Tiers(tiers_ms or ())))}


def _key(case: Case) -> bytes | None:
    key = case.take("key", None)
    return None if key is None else body_of(key)


def _raw(headers: Mapping[str, str | None]) -> dict[str, bytes | None]:
    return {name: None if text is None else text.encode() for name, text in headers.items()}


def _described(record: records.Record) -> dict[str, Any]:
    return {
        "topic": record.topic,
        "key": record.key,
        "value": record.value,
        "headers": dict(record.headers),
        "timestamp": record.timestamp or "now",
    }
