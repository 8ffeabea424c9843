"""Values that are stored as JSON."""

from collections.abc import Mapping

import msgspec

from babelqueue.core.messages import NO_HEADERS
from babelqueue.envelope.subclasses import as_base


def encode_headers(headers: Mapping[str, str]) -> str | None:
    return to_json(dict(headers)) if headers else None


def decode_headers(written: str | bytes | None) -> Mapping[str, str]:
    return msgspec.json.decode(written, type=dict[str, str]) if written else NO_HEADERS


def to_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=as_base).decode()
