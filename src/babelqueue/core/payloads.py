"""Turns a payload into the type that its handler is annotated with."""

import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, get_args, get_origin

import msgspec
import msgspec.inspect as kinds

from babelqueue.envelope.text import bounded
from babelqueue.exceptions import ConfigurationError, PayloadMismatchError

Plaintexts = Mapping[str, bytes]
"""The JSON that each encrypted field of a message stands for."""

_MAPPINGS = (dict, Mapping, MutableMapping)
_PLAIN = (*_MAPPINGS, Any, object, NoneType, None)
_JSON = (*_PLAIN, list, Sequence, str, int, float, bool)
# Handlers of dicts often import these for type checkers alone.
_USUAL_NAMES = {
    name: getattr(typing, name) for name in ("Any", "Dict", "Mapping", "MutableMapping")
}


def decoder_for(function: Any, annotation: Any, handler_name: str) -> "Decoder | None":
    """None if the annotation of `function`'s payload asks for the plain dict."""
    try:
        kind = resolve(function, annotation)
        if _is_plain(kind, _PLAIN):
            return None
        return _ModelDecoder(kind) if needs_pydantic(kind) else _StructDecoder(kind)
    except Exception as error:  # An annotation is code, and may raise anything.
        raise ConfigurationError(
            f"handler {handler_name} cannot get its payload as {annotation!r}: {error}. Use dict, "
            "or a dataclass, Struct, TypedDict or Pydantic model that its module defines or imports"
        ) from error


def resolve(function: Any, annotation: Any) -> Any:
    """The type that one of `function`'s annotations names, even if it is written as text."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    names = _USUAL_NAMES | _globals_of(function)
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


def path_of(steps: Iterable[str | int | None]) -> str:
    """Such as `lines[0].sku`. None stands for every item."""
    text = "".join(
        f".{step}" if isinstance(step, str) else f"[{'' if step is None else step}]"
        for step in steps
    )
    return bounded(text.removeprefix("."), 200)


class Decoder:
    def __init__(self, kind: Any) -> None:
        self._name = kind.__name__ if isinstance(kind, type) else str(kind)

    def decode(self, data: Any, body: bytes, is_intact: bool, plaintexts: Plaintexts) -> Any:
        """`data` came from `body`, if there is one. Unless `is_intact`, it may have changed."""
        try:
            return self._decode(data, body, is_intact, plaintexts)
        except (ValueError, ArithmeticError, AssertionError, RecursionError) as error:
            violation = self._violation(error) or f"<root>: refused with {type(error).__name__}"
        # Raised out here, so that nothing chains it to an error which quotes the value.
        raise PayloadMismatchError(
            f"data does not fit {self._name}: {violation}", violation=violation
        )

    def _decode(self, data: Any, body: bytes, is_intact: bool, plaintexts: Plaintexts) -> Any:
        raise NotImplementedError

    def _violation(self, error: Exception) -> str | None:
        raise NotImplementedError


_AT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.S)
_MISSING = re.compile(r"Object missing required field `(.*)`")
# Only msgspec's fixed phrases are repeated. The others, and a __post_init__'s, may hold the value.
_FIXED_PHRASE = re.compile(
    r"Expected `[a-z |]+`(, got `\w+`| (of length )?[<>]=? [-+.\de]+"
    r"| with (a|no) timezone component)"
    r"|Invalid (UUID|decimal string|base64 encoded string|enum value|RFC3339 encoded \w+)"
    r"|Object contains unknown field"
)
_write_exactly = msgspec.json.Encoder(decimal_format="number").encode


class _StructDecoder(Decoder):
    def __init__(self, kind: Any) -> None:
        super().__init__(kind)
        info = kinds.type_info(kind)
        if not _is_object(info):
            raise TypeError("a payload is always a JSON object")
        parts = list(_parts(info, set()))
        for part in parts:
            if isinstance(part, kinds.CustomType) and part.cls is not object:
                raise TypeError(f"JSON cannot be decoded as {part.cls.__name__}")
        self._needs_digits = any(isinstance(p, kinds.DecimalType | kinds.RawType) for p in parts)
        self._kind = kind
        self._from_payload = msgspec.json.Decoder(kind).decode
        self._from_body = msgspec.json.Decoder(msgspec.defstruct("Body", [("data", kind)])).decode

    def _decode(self, data: Any, body: bytes, is_intact: bool, plaintexts: Plaintexts) -> Any:
        if not self._needs_digits:
            return msgspec.convert(data, self._kind, str_keys=True)
        # An unusual body, which msgspec refuses, may hold a good payload all the same.
        with suppress(msgspec.DecodeError):
            if is_intact or (not plaintexts and msgspec.json.decode(body).get("data") == data):
                return self._from_body(body).data  # type: ignore[attr-defined]
        exact = _with_digits(data, body, plaintexts, Decimal)
        try:
            written = _write_exactly(exact)
        except UnicodeEncodeError:  # msgspec neither writes nor parses a lone surrogate
            return msgspec.convert(exact, self._kind, str_keys=True)
        return self._from_payload(written)

    def _violation(self, error: Exception) -> str | None:
        parts = _AT.fullmatch(str(error))
        if not parts or not isinstance(error, msgspec.ValidationError):
            return None
        path, problem = (parts[2] or "").replace("[...]", ".*"), "invalid value"
        if missing := _MISSING.fullmatch(parts[1]):
            path, problem = f"{path}.{missing[1]}", "missing"
        elif phrase := _FIXED_PHRASE.match(parts[1]):
            problem = phrase[0][0].lower() + phrase[0][1:]
        return f"{bounded(path.removeprefix('.'), 200) or '<root>'}: {problem}"


class _WrittenFloat(float):
    """Pydantic's parser rounds to a float first, but it makes a Decimal of a float's `str`."""

    digits: str

    @classmethod
    def parse(cls, digits: str) -> float:
        number = cls(digits)
        number.digits = digits
        return number

    def __str__(self) -> str:
        return self.digits


class _ModelDecoder(Decoder):
    def __init__(self, kind: Any) -> None:
        import pydantic

        super().__init__(kind)
        self._error = pydantic.ValidationError
        self._adapter = pydantic.TypeAdapter(kind)
        self._adapter.rebuild(raise_errors=True)
        self._declared = repr(self._adapter.core_schema)
        self._needs_digits = "'type': 'decimal'" in self._declared
        self._is_strict = "'strict': True" in self._declared

    def _decode(self, data: Any, body: bytes, is_intact: bool, plaintexts: Plaintexts) -> Any:
        if self._is_strict or not self._needs_digits:
            # A strict model takes a datetime as text only from JSON, which has no lone surrogates.
            with suppress(UnicodeEncodeError):
                model = self._adapter.validate_json(msgspec.json.encode(data))
                if not self._needs_digits:
                    return model
        exact = _with_digits(data, body, plaintexts, _WrittenFloat.parse)
        return self._adapter.validate_python(exact, strict=False)

    def _violation(self, error: Exception) -> str | None:
        if not isinstance(error, self._error):
            return None
        first = error.errors()[0]
        # A name that the model does not hold is the payload's own: an address as a key, say.
        steps = [
            step if repr(step) in self._declared or type(step) is int else "*"
            for step in first["loc"]
        ]
        return f"{path_of(steps) or '<root>'}: {first['type']}"


def _with_digits(
    data: Any, body: bytes, plaintexts: Plaintexts, exact: Callable[[str], Any]
) -> Any:
    """`data`, with `exact` of the producer's digits in place of each float that lost some."""

    def number(digits: str) -> Any:
        rounded = float(digits)
        return rounded if repr(rounded) == digits else exact(digits)

    def restore(value: Any, written: Any) -> Any:
        if type(written) is str and written in plaintexts:
            written = json.loads(plaintexts[written], parse_float=number)
        if type(value) is float and isinstance(written, float | Decimal):
            return written if float(written) == value else value
        if type(value) is type(written) is dict:
            return {name: restore(item, written.get(name)) for name, item in value.items()}
        if type(value) is type(written) is list:
            return [*map(restore, value, written), *value[len(written) :]]
        return value

    return restore(data, json.loads(body, parse_float=number).get("data")) if body else data


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals_of(function.func)
    if isinstance(function, type):
        return vars(sys.modules[function.__module__])
    if not inspect.isroutine(function):
        return _globals_of(type(function).__call__)
    return getattr(function, "__globals__", {})


def _is_plain(kind: Any, allowed: tuple[Any, ...]) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (typing.Union, UnionType):
        return all(_is_plain(option, allowed) for option in arguments)
    if origin is typing.Annotated:
        return _is_plain(arguments[0], allowed)
    if isinstance(kind, typing.TypeVar):
        return _is_plain(kind.__bound__, allowed)
    return (origin or kind) in allowed and all(_is_plain(inner, _JSON) for inner in arguments)


def needs_pydantic(kind: Any) -> bool:
    if _is_model(kind):
        return True
    return any(_is_model(getattr(p, "cls", None)) for p in _parts(kinds.type_info(kind), set()))


def _is_model(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__") or any(map(_is_model, get_args(kind)))


def _is_object(info: kinds.Type) -> bool:
    if isinstance(info, kinds.Metadata):
        return _is_object(info.type)
    if isinstance(info, kinds.UnionType):
        return any(map(_is_object, info.types))
    if isinstance(info, kinds.StructType):
        return not info.array_like
    return isinstance(info, kinds.DataclassType | kinds.TypedDictType | kinds.DictType)


def _parts(info: Any, seen: set[int]) -> Iterator[Any]:
    """Every type that `info` is made of, at any depth."""
    if isinstance(info, tuple):
        for each in info:
            yield from _parts(each, seen)
    elif isinstance(info, kinds.Type | kinds.Field) and id(info) not in seen:
        seen.add(id(info))
        yield info
        yield from _parts(msgspec.structs.astuple(info), seen)
