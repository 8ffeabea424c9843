"""What commands say about a body."""

import base64
from typing import Any

from babelqueue.cli import output
from babelqueue.envelope.members import split
from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.rules import SCHEMA_VERSION
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import InvalidPayloadError


def readable(body: bytes) -> Envelope:
    """Raises if a worker would keep the body from every handler."""
    envelope = read(body)
    if isinstance(envelope, Poison):
        raise InvalidPayloadError(envelope.cause)
    if (version := envelope.meta.get("schema_version")) not in (None, SCHEMA_VERSION):
        raise InvalidPayloadError(f"schema version {version} is not supported")
    return envelope


def body_fields(body: bytes) -> dict[str, Any]:
    """As text and not as nested JSON, so that no number is rounded on its way to a script."""
    try:
        return {"body": body.decode(), "body_encoding": "utf-8"}
    except UnicodeDecodeError:
        return {"body": base64.b64encode(body).decode(), "body_encoding": "base64"}


def message_fields(body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    summary = summarize(body)
    return {
        "id": summary.id,
        "urn": summary.urn,
        "trace_id": summary.trace_id,
        "attempts": summary.attempts,
        "created_at": summary.created_at,
        "headers": headers,
    } | body_fields(body)


def row_of(body: bytes) -> list[output.Cell]:
    """Its id, URN, age and data."""
    it = summarize(body)
    urn = (it.urn, "cyan") if it.urn else ("poison", "red")
    return [it.id or None, urn, output.age(it.created_at), output.clipped(_data_of(body), 80)]


def _data_of(body: bytes) -> str:
    """The payload as it was written, or all of a body that has none."""
    text = body.decode(errors="backslashreplace")
    try:
        return {member.name: member.written_value for member in split(text)}.get("data", text)
    except (ValueError, RecursionError):
        return text


def show_message(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.show_json(fields)
        return
    shown = dict(fields)
    for name in fields:
        if name.endswith(("_at", "_until")):
            shown[name] = output.moment(fields[name])
    headers = fields.get("headers", {})
    shown["headers"] = "\n".join(f"{name}: {text}" for name, text in headers.items())
    if fields["body_encoding"] == "utf-8":
        del shown["body_encoding"]
    output.show_fields(shown)
