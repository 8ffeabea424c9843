"""Our messages as SQS's, and back. Pure: no client and no clock."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from babelqueue.core.messages import REASON_HEADER, Delivery, Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, too_large

Entry = dict[str, Any]
"""One item of a batch request."""
Message = Mapping[str, Any]
"""As ReceiveMessage gives it."""
Attributes = dict[str, dict[str, Any]]

MAX_BYTES = 2**20
"""Of a message with its attributes, and also of a whole batch."""
MAX_ATTRIBUTES = 10
MAX_DELAY = 900
SNOOZE_ATTRIBUTE = "bq-snooze"

_PROJECTED = {
    "bq-job": ("urn", "String"),
    "bq-trace-id": ("trace_id", "String"),
    "bq-message-id": ("id", "String"),
    "bq-schema-version": ("schema_version", "Number"),
    "bq-source-lang": ("lang", "String"),
    "bq-created-at": ("created_at", "Number"),
}
_RESERVED = {*_PROJECTED, SNOOZE_ATTRIBUTE}
_SNOOZE = re.compile(r"([0-9]{1,15}) ([0-9]{1,15}) ([0-9]{1,15})")
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.I | re.ASCII)


class Snoozed(NamedTuple):
    """What a delayed copy carries, since SQS counts its receives from nothing."""

    receives: int = 0
    attempts: int = 0
    due_at: int = 0
    """In Unix milliseconds, if that is later than SQS can delay it."""


_NEVER_SNOOZED = Snoozed()


def attributes_of(summary: Summary) -> Attributes:
    """A value that SQS would refuse is left out: the body has it anyway."""
    return {
        name: {"DataType": kind, "StringValue": text}
        for name, (field, kind) in _PROJECTED.items()
        if (value := getattr(summary, field)) is not None
        and (text := str(value))
        and not _FORBIDDEN.search(text)
    }


def entry_of(message: Outgoing) -> Entry:
    attributes = attributes_of(message.summary) | _header_attributes(message.headers)
    entry = _entry(_escaped(message.body.decode()), attributes)
    if message.delay:
        entry["DelaySeconds"] = math.ceil(message.delay)
    return entry


def check(message: Outgoing) -> None:
    """Refuse what AWS would, which is more than its emulators do."""
    _check_body(message.body)
    for name, value in message.headers.items():
        if name in _RESERVED or not _ATTRIBUTE_NAME.fullmatch(name):
            raise ConfigurationError(
                f"header {name!r}: on SQS a name has letters, digits, hyphens, underscores and "
                "inner dots, and is neither AWS's nor one of the envelope's attributes"
            )
        if not value or _FORBIDDEN.search(value):
            raise ConfigurationError(
                f"header {name!r}: on SQS a value cannot be empty or have control characters"
            )
    entry = entry_of(message)
    if (excess := len(entry.get("MessageAttributes", ())) - MAX_ATTRIBUTES) > 0:
        raise ConfigurationError(
            f"SQS has room for {len(message.headers) - excess} headers on this message, "
            f"not {len(message.headers)}; use meta for the rest"
        )
    if (size := size_of(entry)) > MAX_BYTES:
        raise too_large(
            f"the message is {size:,} bytes with its attributes and the limit on SQS is "
            f"{MAX_BYTES:,}"
        )


def dead_letter_entries(copy: Outgoing, original: Message, reason: str | None) -> Iterator[Entry]:
    """Forms of a dead letter, best first. The last is the original, which SQS once accepted."""
    kept = _attributes_as_sent(original)
    added = attributes_of(copy.summary) | _header_attributes(copy.headers)
    why = _header_attributes({REASON_HEADER: bounded(reason or "", 200)})
    for body, extra in ((_escaped(copy.body.decode()), added), (original["Body"], why)):
        if size_of(entry := _entry(body, _filled(kept, extra))) <= MAX_BYTES:
            yield entry
    yield _entry(original["Body"], kept)


def forwarded_entry(copy: Outgoing, original: Message) -> Entry:
    """With every header, and as many of the envelope's attributes as there is room for.

    Headers are only text, so the original gives back their types, and its binary attributes.
    """
    sent = _attributes_as_sent(original)
    own = _header_attributes(copy.headers) | {
        name: attribute
        for name, attribute in sent.items()
        if attribute.get("StringValue") == copy.headers.get(name)
    }
    projected = attributes_of(copy.summary)
    # Those that the original had come first, since its consumers may rely on them.
    projected = {name: projected[name] for name in sent if name in projected} | projected
    body = _escaped(copy.body.decode())
    entry = _entry(body, own | _filled(own, projected))
    return entry if size_of(entry) <= MAX_BYTES else _entry(body, own)


def snoozed_entry(delivery: Delivery, original: Message, delay: float, now: float) -> Entry | None:
    """A copy with the same body and headers. None if it has no room for its counts."""
    due_at = round((now + delay) * 1000) if delay > MAX_DELAY else 0
    counts = f"{delivery.receives + 1} {delivery.min_attempts} {due_at}"
    sent = _attributes_as_sent(original)
    # The version is the only one of the envelope's attributes that a worker acts on.
    own = {
        name: attribute
        for name, attribute in sent.items()
        if name not in _PROJECTED or name == "bq-schema-version"
    } | _header_attributes({SNOOZE_ATTRIBUTE: counts})
    entry = _entry(delivery.body.decode(), _filled(own, sent))
    if len(own) > MAX_ATTRIBUTES or size_of(entry) > MAX_BYTES:
        return None
    entry["DelaySeconds"] = min(math.ceil(delay), MAX_DELAY)
    return entry | ({"MessageGroupId": delivery.key.decode()} if delivery.key else {})


def snooze_of(message: Message) -> Snoozed:
    attribute = message.get("MessageAttributes", {}).get(SNOOZE_ATTRIBUTE)
    match = attribute and _SNOOZE.fullmatch(attribute.get("StringValue", ""))
    return Snoozed(*map(int, match.groups())) if match else _NEVER_SNOOZED


def size_of(entry: Entry) -> int:
    size = len(entry.get("MessageBody", "").encode())
    for name, attribute in entry.get("MessageAttributes", {}).items():
        value = attribute[_value_name(attribute)]
        size += len(name) + len(attribute["DataType"])
        size += len(value.encode() if isinstance(value, str) else value)
    return size


def delivery_of(message: Message, receipt: object) -> Delivery:
    attributes = message.get("MessageAttributes", {})
    texts = {name: a["StringValue"] for name, a in attributes.items() if "StringValue" in a}
    group = message.get("Attributes", {}).get("MessageGroupId")
    snoozed, receives = snooze_of(message), earlier_receives(message)
    return Delivery(
        message["Body"].encode(),
        receipt,
        {name: text for name, text in texts.items() if name not in _RESERVED},
        key=group.encode() if group else None,
        min_attempts=snoozed.attempts + receives,
        receives=snoozed.receives + receives,
        version=texts.get("bq-schema-version"),
    )


def stated_id(message: Message) -> str | None:
    """The envelope's id, if its sender repeated it in an attribute."""
    attributes: Attributes = message.get("MessageAttributes", {})
    return attributes.get("bq-message-id", {}).get("StringValue")


def earlier_receives(message: Message) -> int:
    return max(_system_number(message, "ApproximateReceiveCount") - 1, 0)


def most_lease_expiries(message: Message, lease: int, now: float) -> int:
    """An upper bound: SQS counts retries as receives too, but each expiry takes a whole lease."""
    age = now - _system_number(message, "ApproximateFirstReceiveTimestamp") / 1000
    # Rounded, in case our clock is behind SQS's.
    return min(earlier_receives(message), max(round(age / lease), 0))


def _check_body(body: bytes) -> None:
    try:
        text = body.decode()
        if _FORBIDDEN.search(text):
            # Of these characters JSON allows only the two that can be escaped in its strings.
            msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, msgspec.DecodeError, RecursionError):
        text = ""
    if not text:
        raise InvalidPayloadError(
            "on SQS a body must be UTF-8 text, not empty and without control characters"
        )


def _escaped(text: str) -> str:
    return text.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _entry(body: str, attributes: Attributes) -> Entry:
    return {"MessageBody": body} | ({"MessageAttributes": attributes} if attributes else {})


def _attributes_as_sent(message: Message) -> Attributes:
    return {
        name: {part: attribute[part] for part in ("DataType", _value_name(attribute))}
        for name, attribute in message.get("MessageAttributes", {}).items()
        if name != SNOOZE_ATTRIBUTE
    }


def _filled(attributes: Attributes, more: Attributes) -> Attributes:
    """With as many of `more` as there is room for, and none replaced."""
    return dict(list((attributes | more | attributes).items())[:MAX_ATTRIBUTES])


def _header_attributes(headers: Mapping[str, str]) -> Attributes:
    return {
        name: {"DataType": "String", "StringValue": _FORBIDDEN.sub(" ", value)}
        for name, value in headers.items()
        if value
    }


def _value_name(attribute: Mapping[str, Any]) -> str:
    return "StringValue" if "StringValue" in attribute else "BinaryValue"


def _system_number(message: Message, name: str) -> int:
    text = message.get("Attributes", {}).get(name)
    return int(text) if text and re.fullmatch(r"[0-9]{1,18}", text) else 0
