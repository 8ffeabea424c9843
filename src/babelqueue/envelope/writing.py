"""Makes new envelopes, and refuses what a consumer could not read back unchanged."""

import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from babelqueue.envelope import rules, values
from babelqueue.envelope.ids import new_id
from babelqueue.envelope.subclasses import as_base
from babelqueue.envelope.text import BLANK, pointer_to
from babelqueue.exceptions import (
    ConfigurationError,
    EnvelopeKeyError,
    InvalidPayloadError,
    too_large,
)

_encode = msgspec.json.Encoder(enc_hook=as_base).encode


def make(
    urn: str,
    data: Any,
    queue: str,
    trace_id: str | None,
    extra_meta: Mapping[str, Any] | None,
    now: float,
) -> dict[str, Any]:
    if not isinstance(urn, str) or not (urn := urn.strip(BLANK)):
        raise ConfigurationError("a message needs a URN, such as 'urn:shop:orders:created'")
    if not isinstance(data, dict):
        data = as_object(data)
    if trace_id is not None and not isinstance(trace_id, str):
        raise ConfigurationError(f"trace_id must be text, not {type(trace_id).__name__}")
    meta = {
        "id": new_id(),
        "queue": queue,
        "lang": rules.SOURCE_LANG,
        "schema_version": rules.SCHEMA_VERSION,
        "created_at": int(now * 1000),
    }
    if extra_meta is not None:
        _extend(meta, extra_meta)
    trace_id = (trace_id and trace_id.strip(BLANK)) or new_id()
    return {"job": urn, "trace_id": trace_id, "data": data, "meta": meta, "attempts": 0}


def serialise(envelope: dict[str, Any], room: int = sys.maxsize, only_data: bool = False) -> bytes:
    """Encode an envelope, refusing one well over `room` bytes before it can fill the memory.

    `only_data` says that `make` wrote every other member, so those need no check. Typed values are
    replaced in `envelope`, since a model may hold an iterator and can be dumped only once.
    """
    try:
        try:
            if only_data:
                values.inspect(envelope["data"], room, 1)
            else:
                values.inspect(envelope, room)
        except values.NotPlainError:
            envelope.update(values.to_builtins(envelope))
            values.inspect(envelope, room)
        return _encode(envelope)
    except values.PayloadTooLargeError:
        raise too_large(f"the message is larger than the limit of {room:,} bytes") from None
    except values.UNWRITABLE as error:
        # Only the kind, because a UnicodeEncodeError holds the text.
        problem = str(error) if type(error) is TypeError else type(error).__name__
    raise InvalidPayloadError(
        values.first_fault(envelope, room) or f"the message cannot be written as JSON: {problem}"
    )


def refuse_forbidden(envelope: dict[str, Any]) -> None:
    pointers = rules.forbidden_pointers(envelope) + ["/urn"] * ("urn" in envelope)
    if pointers:
        raise EnvelopeKeyError(f"an envelope must not have the member {pointers[0]}", pointers[0])


def as_object(data: object) -> dict[str, Any]:
    """A payload's members, whether it is a mapping, a dataclass, a Struct or a Pydantic model."""
    if isinstance(data, Mapping):
        return dict(data)
    try:
        members = values.to_builtins(data)
    except values.UNWRITABLE:
        members = None
    if isinstance(members, dict):
        return members
    if values.fields_of(data) is not None:
        serialise({"data": data})  # to name the field at fault
    raise InvalidPayloadError(
        "data must be a JSON object (a dict, dataclass, Struct or Pydantic model), "
        f"not {type(data).__name__}"
    )


def _extend(meta: dict[str, Any], extra: Mapping[str, Any]) -> None:
    if not isinstance(extra, Mapping):
        raise ConfigurationError(f"meta must be a mapping, not {type(extra).__name__}")
    for name in extra:
        if name in meta or name in rules.FORBIDDEN_IN_META:
            pointer = pointer_to("/meta", name)
            raise EnvelopeKeyError(f"{pointer} is reserved; put your own under meta.ext", pointer)
    meta.update(extra)
