"""Between our messages and Kafka's records. Pure."""

import re

from confluent_kafka import Message
from msgspec import Struct, msgpack

from babelqueue.core.messages import NO_HEADERS, Action, Delivery, Outgoing, Settlement
from babelqueue.envelope.rules import INT64_MAX
from babelqueue.transports.kafka.tiers import Tiers

Headers = dict[str, str | bytes | None]
HeaderList = list[tuple[str, str | bytes | None]]
"""Slower than `Headers`, but a name may repeat."""

PARKING_HEADERS = ("bq-delay", "bq-original-topic")
_SUMMARY_HEADERS = (
    "bq-job",
    "bq-trace-id",
    "bq-message-id",
    "bq-schema-version",
    "bq-source-lang",
    "bq-attempts",
)
GROUP_HEADER = "bq-group"
"""On a retry, a dead letter or its redrive: `<topic>/<group>`, where it failed and for whom."""
OWN_HEADERS = frozenset((*_SUMMARY_HEADERS, *PARKING_HEADERS, GROUP_HEADER))
MAX_PROJECTED_CHARACTERS = 500
"""Longer text stays in the body alone, so that headers never push a record over the limit."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class Record(Struct, gc=False):
    """A record to write."""

    topic: str
    value: bytes | None
    key: bytes | None
    headers: Headers | HeaderList
    timestamp: int = 0
    """In Unix milliseconds. The writer replaces one that is not about now."""


def record_of(message: Outgoing) -> Record:
    summary = message.summary
    headers: Headers = {}
    if 0 < len(summary.urn) <= MAX_PROJECTED_CHARACTERS:
        headers["bq-job"] = summary.urn
    if 0 < len(summary.trace_id) <= MAX_PROJECTED_CHARACTERS:
        headers["bq-trace-id"] = summary.trace_id
    if 0 < len(summary.id) <= MAX_PROJECTED_CHARACTERS:
        headers["bq-message-id"] = summary.id
    if (version := summary.schema_version) is not None:
        headers["bq-schema-version"] = b"1" if version == 1 else str(version)
    if 0 < len(summary.lang) <= MAX_PROJECTED_CHARACTERS:
        headers["bq-source-lang"] = summary.lang
    if (attempts := summary.attempts) is not None:
        headers["bq-attempts"] = str(attempts) if attempts else b"0"
    if message.headers:
        headers |= {n: v.encode(errors="surrogateescape") for n, v in message.headers.items()}
    return Record(message.queue, message.body, message.key, headers, summary.created_at or 0)


def copy_of(copy: Outgoing, delivery: Delivery) -> Record:
    """A retry or a dead letter. Summary headers that the copy lacks come from the original."""
    record, original = record_of(copy), msgpack.decode(delivery.receipt)
    headers = dict(record.headers)
    missing = [name for name in _SUMMARY_HEADERS if name in original and name not in headers]
    record.headers = headers | {name: original[name] for name in missing}
    return record


def replacement_of(settlement: Settlement, tiers: Tiers) -> Record:
    """A dead letter, or a retry in its tier."""
    assert settlement.copy is not None
    record = copy_of(settlement.copy, settlement.delivery)
    if settlement.action is Action.DEAD_LETTER:
        return record
    return parked(record, *tiers.for_retry(record.topic, settlement.copy.summary.attempts or 0))


def group_mark(topic: str, group: str) -> bytes:
    """The value of `GROUP_HEADER`. A topic's name has no slash."""
    return f"{topic}/{group}".encode()


def marked(record: Record, mark: str | bytes) -> Record:
    record.headers = {**dict(record.headers), GROUP_HEADER: mark}
    return record


def marked_topic(mark: str | bytes | None) -> str:
    return _text(mark).partition("/")[0]


def is_for_another_group(mark: str | bytes | None, group: str) -> bool:
    """A record without a mark is for every group."""
    return _text(mark).partition("/")[2] not in ("", group)


def parked(record: Record, tier_topic: str, delay_ms: int) -> Record:
    """A copy for a tier. It has no timestamp, since its delay counts from the time of writing."""
    headers = dict(record.headers)
    headers.update(zip(PARKING_HEADERS, (str(delay_ms), record.topic), strict=True))
    return Record(tier_topic, record.value, record.key, headers)


def reinjected(message: Message, work_topic: str) -> Record:
    headers = [header for header in headers_of(message) if header[0] not in PARKING_HEADERS]
    return Record(work_topic, message.value(), message.key(), headers)


def headers_of(message: Message) -> HeaderList:
    try:
        return message.headers() or []  # type: ignore[return-value]
    except (UnicodeDecodeError, SystemError):
        return []  # The client cannot give any of them if one name is not UTF-8.


def delivery_of(body: bytes, key: bytes | None, raw: Headers) -> Delivery:
    headers = NO_HEADERS
    if not OWN_HEADERS.issuperset(raw):
        headers = {name: _text(value) for name, value in raw.items() if name not in OWN_HEADERS}
    # Packed, the headers take a fifth of the memory, and only a copy needs them again.
    delivery = Delivery(body, msgpack.encode(raw), headers, key)
    attempts, version = raw.get("bq-attempts"), raw.get("bq-schema-version")
    delivery.attempts = 0 if attempts == b"0" else _count(_text(attempts))
    delivery.version = "1" if version == b"1" else _text(version) or None
    return delivery


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value or ""


def _count(text: str) -> int | None:
    return min(max(int(text), 0), INT64_MAX) if _INTEGER.fullmatch(text) else None
