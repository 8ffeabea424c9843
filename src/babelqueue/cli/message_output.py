"""Shows a message as fields, as JSON or as a row of a table."""

import base64
from collections.abc import Mapping
from typing import Any

from babelqueue.admin.text import clipped
from babelqueue.cli import output
from babelqueue.envelope.members import split
from babelqueue.envelope.summary import summarize


def body_fields(body: bytes) -> dict[str, Any]:
    """As text and not as nested JSON, so that no number is rounded on its way to a script."""
    try:
        return {"body": body.decode(), "body_encoding": "utf-8"}
    except UnicodeDecodeError:
        return {"body": base64.b64encode(body).decode(), "body_encoding": "base64"}


def message_fields(body: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
    summary = summarize(body)
    return {
        "id": summary.id,
        "urn": summary.urn,
        "trace_id": summary.trace_id,
        "attempts": summary.attempts,
        "created_at": summary.created_at,
        "headers": dict(headers),
    } | body_fields(body)


def row_of(body: bytes) -> list[output.Cell]:
    """Its id, URN, age and data."""
    it = summarize(body)
    urn = (it.urn, "cyan") if it.urn else ("poison", "red")
    return [it.id or None, urn, output.age(it.created_at), clipped(_data_of(body), 80)]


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
