"""Turns a body into an envelope, or says why it is poison. The only place that decides."""

import json
import logging
import math
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from babelqueue.envelope import rules
from babelqueue.envelope.members import Member, split
from babelqueue.envelope.text import BLANK, has_text

log = logging.getLogger("babelqueue.codec")

NO_IDENTITY = "the envelope has no URN: 'job' or 'urn' must be a string that is not blank"


class Envelope(Struct, gc=False):
    """A body that a handler may see. Absent and null members are filled in."""

    job: str
    trace_id: str
    data: dict[str, Any]
    meta: dict[str, Any]
    attempts: int
    members: dict[str, Any] | None = None
    """Every member, if the body was not the canonical five."""

    def as_dict(self) -> dict[str, Any]:
        return self.members or {
            "job": self.job,
            "trace_id": self.trace_id,
            "data": self.data,
            "meta": self.meta,
            "attempts": self.attempts,
        }

    def __repr__(self) -> str:
        return f"<Envelope {self.job!r}>"


class Poison(Struct):
    """A body that no handler may see. `cause` never quotes the payload."""

    cause: str
    members: dict[str, Any] | None = None
    """Every member, if the body is at least a JSON object."""

    def __repr__(self) -> str:
        return f"<Poison: {self.cause}>"


_Count = Annotated[int, msgspec.Meta(ge=0, le=rules.INT64_MAX)]
_Int64 = Annotated[int, msgspec.Meta(ge=rules.INT64_MIN, le=rules.INT64_MAX)]


class _CanonicalMeta(Struct, forbid_unknown_fields=True, gc=False):
    id: str
    queue: str
    lang: str
    schema_version: _Count
    created_at: _Count


class _Canonical(Struct, forbid_unknown_fields=True, gc=False):
    job: str
    trace_id: str
    data: dict[str, Any]
    meta: _CanonicalMeta
    attempts: _Count


class _Head(Struct, gc=False):
    job: str
    trace_id: str
    meta: msgspec.Raw
    attempts: _Count


def _typed_as(types: dict[str, type]) -> Any:
    """A Struct whose members may be absent or null, and which skips all others."""
    fields = []
    for name, kind in types.items():
        exact = _typed_as(rules.INNER_TYPES.get(name, {})) if kind is dict else kind
        fields.append((name, (_Int64 if kind is int else exact) | None, None))
    return msgspec.defstruct("Typed", fields, gc=False)


_decode_canonical = msgspec.json.Decoder(_Canonical).decode
_decode_head = msgspec.json.Decoder(_Head).decode
_check_types = msgspec.json.Decoder(_typed_as(rules.MEMBER_TYPES)).decode
_check_meta = msgspec.json.Decoder(_typed_as(rules.INNER_TYPES["meta"])).decode
_UNUSUAL = (msgspec.MsgspecError, ValueError, RecursionError)


def read(body: bytes, empty_array_as_object: bool = False) -> Envelope | Poison:
    """Never raises. msgspec reads what is sound; the rest is read slowly, to name the cause."""
    if rules.may_hold_huge_integer(body):
        return _read_slowly(body, empty_array_as_object)
    try:
        wire = _decode_canonical(body)
        if wire.job.strip(BLANK):
            return Envelope(wire.job, wire.trace_id, wire.data, asdict(wire.meta), wire.attempts)
    except _UNUSUAL:
        pass
    try:
        _check_types(body)
        members = msgspec.json.decode(body)
    except _UNUSUAL:
        return _read_slowly(body, empty_array_as_object)
    return _verdict(members, None)


def read_without_data(body: bytes) -> Envelope | None:
    """A quick look at a large body, which `read` may yet find to be poison."""
    try:
        head = _decode_head(body)
        _check_meta(head.meta)
        meta = msgspec.json.decode(head.meta)
    except _UNUSUAL:
        return None
    return Envelope(head.job, head.trace_id, {}, meta, head.attempts)


def identity(members: dict[str, Any]) -> str:
    """The URN as written, or "" if there is none."""
    return next((urn for urn in (members.get("job"), members.get("urn")) if has_text(urn)), "")


def _read_slowly(body: bytes, empty_array_as_object: bool = False) -> Envelope | Poison:
    try:
        written = split(body.decode())
        for at, member in enumerate(written if empty_array_as_object else ()):
            if member.name == "data" and member.value == []:
                written[at] = Member("data", member.written_name, "{}")
        cause = _first_fault(written)
    except UnicodeDecodeError as error:
        return Poison(f"the body is not valid UTF-8 at byte {error.start}")
    except ValueError as error:
        return Poison(f"the body is not one JSON object: {error}")
    except RecursionError:
        return Poison(f"the body nests too deeply to parse; the limit is {rules.MAX_DEPTH} levels")
    return _verdict({member.name: member.value for member in written}, cause)


def _verdict(members: dict[str, Any], cause: str | None) -> Envelope | Poison:
    _normalise(members)
    if cause or not has_text(members.get("job")):
        return Poison(cause or NO_IDENTITY, members)
    return Envelope(
        members["job"],
        members.get("trace_id") or "",
        {} if members.get("data") is None else members["data"],
        {} if members.get("meta") is None else members["meta"],
        max(members.get("attempts") or 0, 0),
        members,
    )


_TYPE_NAMES = {str: "a string", dict: "an object", int: "an integer that fits 64 bits"}
_PHP_HINT = (
    "; PHP writes an empty payload as [], which an app with empty_array_as_object=True reads as {}"
)


def _first_fault(written: list[Member]) -> str | None:
    for member in written:
        name, value = member.name, member.value
        if _is_mistyped(value, rules.MEMBER_TYPES.get(name)):
            hint = _PHP_HINT if name == "data" and value == [] else ""
            return f"/{name} must be {_TYPE_NAMES[rules.MEMBER_TYPES[name]]}{hint}"
        if value is None:
            continue
        if name == "data" and _overflows_a_double(member.written_value):
            return "a number in /data is too large for a double; send it as a string"
        if types := rules.INNER_TYPES.get(name):
            for inner, item in _pairs(member.written_value):
                if _is_mistyped(item, types.get(inner)):
                    return f"/{name}/{inner} must be {_TYPE_NAMES[types[inner]]}"
    return None


def _pairs(written: str) -> list[tuple[str, Any]]:
    return [(member.name, member.value) for member in split(written)]


def _is_mistyped(value: object, expected: type | None) -> bool:
    if value is None or expected is None:
        return False
    if type(value) is int and not rules.INT64_MIN <= value <= rules.INT64_MAX:
        return True
    return type(value) is not expected


def _finite(number: str) -> None:
    if math.isinf(float(number)):
        raise OverflowError


_check_numbers = json.JSONDecoder(parse_float=_finite, parse_int=_finite).decode


def _overflows_a_double(written: str) -> bool:
    # On the text, because a repeated name hides its earlier values from the decoded object.
    try:
        _check_numbers(written)
    except OverflowError:
        return True
    return False


def _normalise(members: dict[str, Any]) -> None:
    """Drop forbidden members and fold `urn` into `job`."""
    for pointer in rules.forbidden_pointers(members):
        log.warning("dropped the forbidden envelope member %s", pointer)
        _, *parents, name = pointer.split("/")
        del (members["meta"] if parents else members)[name]
    job, urn = members.get("job"), identity(members)
    if job is not None and not isinstance(job, str):
        log.warning("ignored /job, which is not a string")
    if has_text(members.pop("urn", None)) and has_text(job):
        log.warning("dropped /urn, because /job is present too")
    if urn:
        members["job"] = urn
