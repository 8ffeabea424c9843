"""Finds the value in a payload that JSON cannot carry, and names its place.

The encoder is not enough: it writes NaN as null, copies a `Raw` unread, and has no limit on
integers, nesting or size.
"""

import json
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from math import isfinite
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import astuple

from babelqueue.envelope.rules import MAX_DEPTH
from babelqueue.envelope.screening import HARMLESS, room_after
from babelqueue.envelope.subclasses import as_base
from babelqueue.envelope.text import bounded, pointer_to, well_formed

_SCREENED_FROM = 12
"""With fewer records than this, screening costs more than it saves."""
_SURROGATE = "has a lone surrogate, which UTF-8 cannot hold"


class PayloadTooLargeError(Exception):
    """The payload is too large, even by a low estimate."""


class NotPlainError(TypeError):
    """The payload holds a value that `to_builtins` must convert first."""


class _BadValueError(Exception):
    def __init__(self, problem: str, *path: object) -> None:
        self.problem = problem
        self.path = list(path)
        """The names that lead to the value, innermost first."""


UNWRITABLE = (TypeError, ValueError, OverflowError, RecursionError, _BadValueError)


def first_fault(envelope: dict[str, Any], room: int) -> str | None:
    """Where and why `inspect` or the encoder refused this envelope."""
    try:
        inspect(envelope, room, closely=True)
    except RecursionError:
        return f"the message nests deeper than {MAX_DEPTH} levels, or contains itself"
    except _BadValueError as bad:
        pointer = "".join(pointer_to("", name) for name in reversed(bad.path))
        return f"{bounded(pointer, 200)} {bad.problem}"
    except PayloadTooLargeError:
        pass
    return None


def inspect(
    container: Any, room: int, depth: int = 0, closely: bool = False, screens: bool = True
) -> int:
    """Raises one of `UNWRITABLE`, or returns the bytes of `room` that are left, at most.

    It runs on every publish. So it leaves to the encoder what that refuses by itself, unless it
    is to look `closely`, and finds a value's name only once that has failed.
    """
    if depth > MAX_DEPTH:  # The envelope is level 0, so that the payload gets all of it.
        raise RecursionError
    size = len(container)
    room -= 2 * size
    if room < 0:
        raise PayloadTooLargeError
    if is_object := isinstance(container, dict):
        try:
            room -= len("".join(container))
        except TypeError:
            _check_keys_that_are_not_text(container)
    if is_object and closely:
        for name in filter(_is_ill_formed, container):
            raise _BadValueError(_SURROGATE, name)
    values = container.values() if is_object else container
    if size >= _SCREENED_FROM and screens and not closely and _are_records(values):
        if (left := room_after(values, room, depth)) is not None:
            return left
        screens = False  # Otherwise a doubtful value is screened again at each deeper level.
    try:
        for value in values:
            kind = type(value)
            if kind is str:
                room -= len(value)
                if closely and room >= 0 and _is_ill_formed(value):
                    raise _BadValueError(_SURROGATE)
            elif kind is int:
                if value.bit_length() > 64 and abs(value) > sys.float_info.max:
                    raise _BadValueError("is too large for a double; send it as a string")
            elif kind is float:
                if not isfinite(value):
                    raise _BadValueError(f"is {value}, which JSON cannot hold")
            elif kind is dict or kind is list or kind is tuple:
                room = inspect(value, room, depth + 1, closely, screens)
            elif kind not in HARMLESS:
                room = _inspect_other(value, room, depth, closely)
    except _BadValueError as bad:
        members = container.items() if is_object else enumerate(container)
        bad.path.append(next(name for name, each in members if each is value))
        raise
    if room < 0:
        raise PayloadTooLargeError
    return room


def _are_records(values: Iterable[object]) -> bool:
    return type(next(iter(values))) in (dict, list, tuple)


def to_builtins(value: object) -> Any:
    # msgspec would take a Pydantic dataclass for a plain one, and miss its aliases.
    if _is_model(value):
        return _dump_model(value)
    return msgspec.to_builtins(value, builtin_types=(Decimal, Raw), enc_hook=_convert)


def _convert(value: object) -> Any:
    return _dump_model(value) if _is_model(value) else as_base(value)


def _dump_model(model: Any) -> Any:
    # Pydantic's warnings quote values.
    written = model.__pydantic_serializer__.to_json(model, by_alias=True, warnings=False)
    if b"null" in written or b"NaN" in written or b"Infinity" in written:
        inspect(fields_of(model), sys.maxsize)
    if b"**********" in written:
        _in_python(model, _refuse_a_secret)
    return msgspec.json.decode(written)


def _in_python(model: Any, meet_other: Callable[[object], None]) -> Any:
    """What only Pydantic can write, such as a URL, holds no number and becomes None.

    `meet_other` gets each value that msgspec does not know.
    """

    def enc_hook(value: object) -> object:
        meet_other(value)
        try:
            return as_base(value)
        except TypeError:
            return None

    dumped = model.__pydantic_serializer__.to_python(model, by_alias=True, warnings=False)
    return msgspec.to_builtins(dumped, builtin_types=(Decimal,), enc_hook=enc_hook)


def _refuse_a_secret(value: object) -> None:
    if hasattr(value, "get_secret_value"):
        raise TypeError(
            f"Pydantic writes a {type(value).__name__} as asterisks, so its value would be lost; "
            "exclude that field, or give it a serializer and encrypt it"
        )


def fields_of(value: Any) -> dict[str, Any] | None:
    """What a typed value holds, by the names that are written."""
    import dataclasses

    if _is_model(value):
        plain = _in_python(value, lambda other: None)
        return plain if isinstance(plain, dict) else {"root": plain}
    if isinstance(value, Struct):
        fields = dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, UNSET) for f in dataclasses.fields(value)}
    else:
        return None
    return {name: field for name, field in fields.items() if field is not UNSET}


def _is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_serializer__")


def _check_keys_that_are_not_text(members: dict[Any, Any]) -> None:
    try:
        written = msgspec.json.encode(to_builtins(dict.fromkeys(members)))
    except TypeError:
        raise _BadValueError("has a key that JSON cannot hold, such as None or a tuple") from None
    if len(msgspec.json.decode(written)) < len(members):
        raise _BadValueError("has two keys that JSON writes alike, such as 1 and '1'")


def _is_ill_formed(text: object) -> bool:
    return isinstance(text, str) and text != well_formed(text)


def _inspect_other(value: object, room: int, depth: int, closely: bool) -> int:
    if type(value) is bytes:
        return room - len(value)
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise _BadValueError("is not a finite Decimal, which JSON cannot hold")
        return room
    if not (closely or isinstance(value, Raw)):
        raise NotPlainError
    plain = _one_level_plainer(value)
    try:
        # The list is not written, so its two bytes are given back.
        return inspect([plain], room + 2, depth, closely=True)
    except _BadValueError as bad:
        bad.path.pop()
        raise


def _one_level_plainer(value: object) -> Any:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    try:
        if isinstance(value, Raw):
            return json.loads(str(value, "utf-8"))
        fields = fields_of(value)
        return to_builtins(value) if fields is None else fields
    except (TypeError, ValueError):
        if isinstance(value, Raw):
            raise _BadValueError("is a Raw that does not hold one JSON value") from None
        raise _BadValueError(f"is a {type(value).__name__}, which JSON cannot hold") from None


def exact_number(digits: str) -> float | Raw:
    """A value that encodes as exactly `digits`: a float if possible, since `Raw` is slower."""
    number = float(digits)
    return number if msgspec.json.encode(number) == digits.encode() else Raw(digits)
