"""Dead-letter records: a failed envelope, or a poison body, with the reason beside it."""

import base64
from typing import Any

import msgspec
from msgspec import Raw

from babelqueue.envelope import rules
from babelqueue.envelope.members import JSON_SPACE, Member, join, split
from babelqueue.envelope.reemit import reemit
from babelqueue.envelope.text import bounded

MAX_ERROR_CHARACTERS = 2_000
MAX_TRACEBACK_CHARACTERS = 8_000


def block(
    reason: str,
    original_queue: str,
    attempts: int,
    now: float,
    *,
    error: str | None = None,
    exception: str | None = None,
    traceback: str | None = None,
) -> dict[str, Any]:
    """The `dead_letter` member."""
    members = {
        "reason": reason,
        "error": error and bounded(error, MAX_ERROR_CHARACTERS),
        "exception": exception and bounded(exception, MAX_ERROR_CHARACTERS),
        "failed_at": int(now * 1000),
        "original_queue": original_queue,
        "attempts": min(attempts, rules.INT64_MAX),
        "lang": rules.SOURCE_LANG,
    }
    if traceback:
        members["traceback"] = bounded(traceback, MAX_TRACEBACK_CHARACTERS)
    return members


def failure_record(body: bytes, dead_letter: dict[str, Any]) -> bytes:
    written = msgspec.json.encode(dead_letter).decode()
    # Without its expiry, or a redrive by another SDK would send it back only to be dropped.
    return reemit(body, dead_letter["attempts"], dead_letter=written, keeps_expiry=False)


def poison_record(body: bytes, dead_letter: dict[str, Any]) -> bytes:
    """Splice the block into `body` if every SDK could read the result; else wrap the body."""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        raw = base64.b64encode(body).decode()
        return msgspec.json.encode(
            {"raw": raw, "raw_encoding": "base64", "dead_letter": dead_letter}
        )
    if not _can_splice(text):
        return msgspec.json.encode({"raw": text, "dead_letter": dead_letter})
    opened = text.strip(JSON_SPACE)[:-1]
    comma = "" if opened.rstrip(JSON_SPACE) == "{" else ","
    return f'{opened}{comma}"dead_letter":'.encode() + msgspec.json.encode(dead_letter) + b"}"


def unpack(record: bytes) -> tuple[bytes, dict[str, Any]]:
    """The body that a record was made from, and its block. Other bytes have an empty block."""
    try:
        text = record.decode()
        members = split(text)
        blocks = [member for member in members if member.name == "dead_letter"]
        dead_letter = blocks[-1].value if blocks else None
    except (ValueError, RecursionError):
        return record, {}
    if not isinstance(dead_letter, dict):
        return record, {}
    others = [member for member in members if member.name != "dead_letter"]
    if dead_letter.get("reason") == "poison" and (wrapped := _unwrap(others)) is not None:
        return wrapped, dead_letter
    if blocks != members[-1:]:
        return join(others).encode(), dead_letter
    value_at = text.rindex(blocks[0].written_value)
    opened = text[: text.rindex(blocks[0].written_name, 0, value_at)]
    return f"{opened[: opened.rindex(',')] if others else opened}}}".encode(), dead_letter


def _unwrap(members: list[Member]) -> bytes | None:
    if any(member.name not in ("raw", "raw_encoding") for member in members):
        return None
    try:
        match {member.name: member.value for member in members}:
            case {"raw": str(raw), "raw_encoding": "base64"}:
                return base64.b64decode(raw, validate=True)
            case {"raw": str(raw), **rest} if not rest:
                return raw.encode()
    except (ValueError, RecursionError):
        pass
    return None


def _can_splice(text: str) -> bool:
    try:
        members = split(text)
        msgspec.json.decode(text, type=Raw)  # refuses unpaired surrogate escapes
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    # A body that looks like a wrapper would be unwrapped by whoever reads the record.
    return _unwrap(members) is None and all(member.name != "dead_letter" for member in members)


def text_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return bounded(text or type(error).__name__, MAX_ERROR_CHARACTERS)
