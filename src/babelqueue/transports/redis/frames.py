"""In the list layout, a message with headers is stored inside a JSON frame."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from babelqueue.core.messages import Delivery

_MARKER = b'"__bq_frame"'


class _Frame(msgspec.Struct, kw_only=True):
    version: Literal[1] = msgspec.field(name="__bq_frame")
    headers: Any = None
    body: str


_decode = msgspec.json.Decoder(_Frame).decode


def frame(body: bytes, headers: Mapping[str, str]) -> bytes:
    """A body that is not UTF-8 cannot go in JSON, so it is stored unchanged, without headers."""
    try:
        return msgspec.json.encode(_Frame(version=1, headers=dict(headers), body=body.decode()))
    except UnicodeDecodeError:
        return body


def unframe(deliveries: Iterable[Delivery]) -> None:
    """Split each frame into body and headers. What is not a well-formed frame is a bare body."""
    for delivery in deliveries:
        if delivery.body.find(_MARKER) < 0:  # Quicker than `in`, which first tries an integer.
            continue
        try:
            found = _decode(delivery.body.decode())
        except (ValueError, RecursionError):
            continue
        headers = found.headers if isinstance(found.headers, dict) else {}
        delivery.body = found.body.encode()
        delivery.headers = {k: v for k, v in headers.items() if isinstance(v, str)}
