"""Between our messages and AMQP properties. Pure."""

import copy
import struct
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from pika import BasicProperties
from pika.data import encode_table
from pika.exceptions import AMQPError

from babelqueue.core.messages import NO_HEADERS, Delivery, Outgoing
from babelqueue.envelope.rules import INT64_MAX
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import UnsupportedError

SHORT_STRING_BYTES = 255
MAX_HEADER_BYTES = 120_000
"""All properties must fit in one frame of 128 KiB, with those that the broker adds."""
LAPSES_HEADER = "bq-lapses"
DELAY_HEADER = "bq-delay-"
"""The start of the names that steer a message through the delay queues."""
RETURNS_HEADER = "x-delivery-count"
"""A quorum queue's own count, by which it drops a message that keeps coming back."""
_ATTEMPTS_HEADER = "x-attempts"
PERSISTENT = 2

_PROJECTED = frozenset({"x-schema-version", "x-source-lang", _ATTEMPTS_HEADER})
_ROUTING = ("CC", "BCC")
_DEATH_RECORD = ("x-death", "x-first-death-", "x-last-death-")
_NOT_COPIED = (LAPSES_HEADER, DELAY_HEADER, RETURNS_HEADER, "x-acquired-count", *_DEATH_RECORD)


class AmqpMessage(Struct, gc=False):
    """A message as it goes to the broker."""

    queue: str
    body: bytes
    properties: BasicProperties
    delay: float = 0.0
    needs_quorum: bool = False
    """Whether its queue is made a quorum queue, if it is missing. A classic one is on one node."""


class Receipt(Struct, gc=False):
    tag: int
    properties: BasicProperties
    is_redelivered: bool

    def lapses(self) -> int:
        """The count in the header, plus one for the broker's redelivery mark."""
        counted = (self.properties.headers or {}).get(LAPSES_HEADER)
        counted = max(counted, 0) if isinstance(counted, int) else 0
        return min(counted + self.is_redelivered, INT64_MAX)


def check_headers(headers: Mapping[str, str]) -> None:
    for name in headers:
        if not _is_copied(name):
            raise UnsupportedError(f"the header {name!r} is reserved on RabbitMQ; rename it")
        if not _short(name):
            raise UnsupportedError(
                f"a header's name has 1 to {SHORT_STRING_BYTES} bytes on RabbitMQ"
            )
    if sum(_size(*header) for header in headers.items()) > MAX_HEADER_BYTES:
        raise UnsupportedError(
            f"headers hold at most {MAX_HEADER_BYTES:,} bytes on RabbitMQ; use the payload"
        )


def message_of(outgoing: Outgoing) -> AmqpMessage:
    summary = outgoing.summary
    headers: dict[str, Any] = dict(outgoing.headers)
    for name, number in (
        ("x-schema-version", summary.schema_version),
        (_ATTEMPTS_HEADER, summary.attempts),
    ):
        if number is not None and abs(number) <= INT64_MAX:
            headers[name] = number
    if lang := _short(summary.lang):
        headers["x-source-lang"] = lang
    properties = BasicProperties(
        content_type="application/json",
        content_encoding="utf-8",
        headers=headers,
        delivery_mode=PERSISTENT,
        correlation_id=_short(summary.trace_id),
        message_id=_short(summary.id),
        type=_short(summary.urn),
        app_id="babelqueue",
    )
    return AmqpMessage(outgoing.queue, outgoing.body, properties, outgoing.delay)


def updated_copy(delivery: Delivery, outgoing: Outgoing) -> AmqpMessage:
    """A retry or dead letter, which keeps what only the original's properties say."""
    original = delivery.receipt.properties
    message = message_of(outgoing)
    properties = message.properties
    theirs, ours = original.headers or {}, properties.headers or {}
    if not theirs.keys() <= ours.keys() <= _PROJECTED:  # Our own headers need no slow check.
        properties.headers = _portable({**theirs, **ours})
    for name in ("type", "correlation_id", "message_id", "priority", "reply_to"):
        setattr(properties, name, getattr(properties, name) or getattr(original, name))
    return message


def copy_of(delivery: Delivery, queue: str, delay: float = 0.0) -> AmqpMessage:
    """The same message again, with its count of lease expiries."""
    properties = copy.copy(delivery.receipt.properties)
    properties.headers = _portable(properties.headers or {})
    properties.user_id = None  # The broker refuses any name but the publisher's own.
    if lapses := delivery.receipt.lapses():
        properties.headers[LAPSES_HEADER] = lapses
    return AmqpMessage(queue, delivery.body, properties, delay)


def copy_with_death_record(delivery: Delivery, queue: str) -> AmqpMessage:
    """As `copy_of`, with RabbitMQ's record of why it dead-lettered the message."""
    message = copy_of(delivery, queue)
    for name, value in (delivery.receipt.properties.headers or {}).items():
        if str(name).startswith(_DEATH_RECORD):
            message.properties.headers[name] = value  # type: ignore[index]
    return message


def clear_mark(delivery: Delivery) -> None:
    """For a message that was redelivered without a lease expiry."""
    delivery.receipt.is_redelivered = False
    delivery.lapses = delivery.receipt.lapses()


def delivery_of(tag: int, redelivered: bool, properties: BasicProperties, body: bytes) -> Delivery:
    receipt = Receipt(tag, properties, redelivered)
    headers = properties.headers
    stated = headers.get(_ATTEMPTS_HEADER) if headers else None
    attempts = _attempts_beyond_the_body(stated, body) if stated else None
    if not headers or headers.keys() <= _PROJECTED:
        return Delivery(body, receipt, NO_HEADERS, None, int(redelivered), attempts)
    texts = {
        name: value
        for name, value in headers.items()
        if isinstance(name, str) and isinstance(value, str)
        if name not in _PROJECTED and _is_copied(name)
    }
    return Delivery(body, receipt, texts, None, receipt.lapses(), attempts)


def _attempts_beyond_the_body(stated: object, body: bytes) -> int | None:
    """Laravel's retries raise the header and leave the body as it was."""
    if isinstance(stated, bool) or not isinstance(stated, int):
        return None
    return min(int(stated), INT64_MAX) if stated > max(summarize(body).attempts or 0, 0) else None


def _short(text: str) -> str | None:
    """None if a property cannot hold it. The body still does."""
    return text if 0 < len(text.encode()) <= SHORT_STRING_BYTES else None


def _is_copied(name: object) -> bool:
    return name not in _ROUTING and not str(name).startswith(_NOT_COPIED)


def _portable(headers: Mapping[Any, Any]) -> dict[Any, Any]:
    """Without the largest headers if need be, so that a copy can always be written."""
    sizes = {name: _size(name, value) for name, value in headers.items() if _is_copied(name)}
    kept, room = {}, MAX_HEADER_BYTES + 1_000
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room >= 0:
            kept[name] = headers[name]
    return kept


def _size(name: Any, value: Any) -> int:
    try:
        return encode_table([], {name: value}) - 4  # less the table's own length
    except (AMQPError, ValueError, OverflowError, struct.error):
        return INT64_MAX
