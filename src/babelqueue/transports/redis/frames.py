"""In the list layout, a message with headers is stored inside a JSON frame."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from babelqueue.transports.messages import NO_HEADERS

MARKER = b'"__bq_frame"'


class _Frame(msgspec.Struct, kw_only=True):
    version: Literal[1] = msgspec.field(name="__bq_frame")
    headers: Any = None
    body: str


_decode = msgspec.json.Decoder(_Frame).decode


def frame(body: bytes, headers: Mapping[str, str]) -> bytes:
    """A body that is not UTF-8 fits no frame. It stays bare: its bytes matter more than headers."""
    try:
        return msgspec.json.encode(_Frame(version=1, headers=dict(headers), body=body.decode()))
    except UnicodeDecodeError:
        return body


def unframe(value: bytes) -> tuple[bytes, Mapping[str, str]]:
    """The body and headers. Whatever is not a well-formed frame is a bare body."""
    try:
        found = _decode(value.decode())
    except (ValueError, RecursionError):
        return value, NO_HEADERS
    headers = found.headers if isinstance(found.headers, dict) else {}
    return found.body.encode(), {k: v for k, v in headers.items() if isinstance(v, str)}
