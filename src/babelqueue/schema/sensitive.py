"""Finds the fields that a schema marks as personal data."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from babelqueue.core.payloads import path_of
from babelqueue.exceptions import ConfigurationError
from babelqueue.schema.providers import Schema, written

Field = tuple[str | None, ...]
"""The names that lead to a field. None stands for every item of an array."""
Marks = Mapping[str | None, "Marks | None"]
"""A tree of field names, whose leaves are the fields to encrypt."""

SENSITIVE = "x-gdpr-sensitive"


class SensitivePath(NamedTuple):
    path: str
    category: str


def sensitive_paths(schema: Schema) -> list[SensitivePath]:
    """The marked fields, such as `lines[].email`, in order of their paths."""
    found = _categories(_checked(schema)).items()
    return sorted(SensitivePath(path_of(steps), category) for steps, category in found)


def marks_of(schema: Schema | None) -> Marks:
    return {} if schema is None else _as_tree(_checked(schema))


def _checked(schema: Schema) -> bytes:
    if not isinstance(schema, (dict, Mapping, bool)):
        raise ConfigurationError(f"a schema must be a mapping, not {type(schema).__name__}")
    try:
        return written(schema)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ConfigurationError(f"a schema cannot be written as JSON: {error}") from None


@lru_cache(maxsize=4096)
def _as_tree(text: bytes) -> Marks:
    fields = _categories(text)
    tree: dict[str | None, Any] = {}
    for field in filter(None, fields):
        # What is inside a marked field is encrypted with it.
        if not any(field[:length] in fields for length in range(1, len(field))):
            branch = tree
            for name in field[:-1]:
                branch = branch.setdefault(name, {})
            branch[field[-1]] = None
    return tree


_REFERENCES = frozenset({"$ref", "$dynamicRef", "$recursiveRef"})
_SAME_PLACE = frozenset({"allOf", "anyOf", "oneOf", "then", "else"})
_NO_PLACE = frozenset({"$defs", "definitions", "const", "default", "enum", "examples"})


def _categories(text: bytes) -> dict[Field, str]:
    """The category of each marked field."""
    root, cycles = json.loads(text), set()

    def marks(node: Any, at: Field, inside: tuple[str, ...]) -> Iterator[tuple[Field, str]]:
        if isinstance(node, list):
            for each in node:
                yield from marks(each, at, inside)
        for keyword, value in node.items() if isinstance(node, dict) else ():
            if keyword == SENSITIVE:
                if not isinstance(value, bool | str):
                    raise ConfigurationError(
                        f"{SENSITIVE} must be true, false or a category's name"
                    )
                if value:
                    yield at, "" if value is True else value
            elif keyword == "properties":
                for name, inner in _properties(value, at).items():
                    yield from marks(inner, (*at, name), inside)
            elif keyword == "items" and isinstance(value, dict):
                yield from marks(value, (*at, None), inside)
            elif keyword in _SAME_PLACE:
                yield from marks(value, at, inside)
            elif keyword in _REFERENCES and not isinstance(value, str):
                raise _malformed(at, f"{keyword} must be text")
            elif keyword in _REFERENCES and value in inside:
                cycles.add(value)
            elif keyword in _REFERENCES:
                found = list(marks(_target(root, value), at, (*inside, value)))
                if found and value in cycles:
                    raise _unplaced(f"the recursive $ref {value!r}")
                yield from found
            elif keyword not in _NO_PLACE and any(marks(value, at, inside)):
                raise _unplaced(keyword)

    return dict(marks(root, (), ()))


def _properties(value: object, at: Field) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _malformed(at, "properties must map names to schemas")
    for name, inner in value.items():
        if not isinstance(inner, dict | bool):
            raise _malformed((*at, name), "a property's schema must be a mapping")
    return value


def _malformed(at: Field, problem: str) -> ConfigurationError:
    return ConfigurationError(f"a schema is wrong at {path_of(at) or 'its root'}: {problem}")


def _target(node: Any, reference: str) -> Any:
    start, *names = unquote(reference).split("/")
    with suppress(LookupError, TypeError, ValueError):
        for name in names:
            key = name.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        if start == "#":
            return node
    raise ConfigurationError(
        f"cannot look for {SENSITIVE} behind $ref {reference!r}: use one like '#/$defs/name'"
    )


def _unplaced(where: str) -> ConfigurationError:
    return ConfigurationError(
        f"{SENSITIVE} under {where} names no fixed field: mark the property that holds it"
    )
