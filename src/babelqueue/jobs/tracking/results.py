"""Turns what a handler returns into JSON, and back into the type that it is annotated with."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from babelqueue.core.payloads import needs_pydantic
from babelqueue.envelope import writing
from babelqueue.exceptions import MessageTooLargeError

MAX_RESULT_BYTES = 2**20
_PREFIX = len(b'{"result":')

Decode = Callable[[bytes], Any]


def encode_result(result: object) -> bytes:
    """By the rules for payloads. Raises `InvalidPayloadError`, which never quotes the value."""
    try:
        written = writing.serialise({"result": result}, MAX_RESULT_BYTES)[_PREFIX:-1]
    except MessageTooLargeError:
        written = None
    if written is None or len(written) > MAX_RESULT_BYTES:
        raise MessageTooLargeError(
            f"it is larger than the limit of {MAX_RESULT_BYTES:,} bytes; store it elsewhere and "
            "return a reference"
        )
    return written


def result_decoder(kind: Any) -> Decode:
    """Raises `TypeError` for a type that JSON cannot be read as."""
    if kind in (Any, object):
        return json.loads
    if not needs_pydantic(kind):
        return msgspec.json.Decoder(kind).decode
    import pydantic

    return pydantic.TypeAdapter(kind).validate_json
