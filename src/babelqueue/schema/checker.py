"""One compiled schema. It says where a payload breaks it, and never quotes a value."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from babelqueue.core.payloads import path_of
from babelqueue.envelope.rules import MAX_DEPTH
from babelqueue.exceptions import ConfigurationError, missing_extra
from babelqueue.schema.sensitive import SENSITIVE

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

_CODES = {
    "required": "missing_required",
    "additionalProperties": "additional_not_allowed",
    "enum": "not_in_enum",
    "const": "wrong_const",
    "minimum": "below_minimum",
    "minLength": "below_min_length",
    "falseSchema": "breaks_false",
}
_TYPE_CODES = {
    "array": "not_an_array",
    "boolean": "not_a_boolean",
    "integer": "not_an_integer",
    "null": "not_null",
    "number": "not_a_number",
    "object": "not_an_object",
    "string": "not_a_string",
}

_SOMEWHERE = "<root>: breaks_schema"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)
_FOLLOWS_ANY_DEPTH = re.compile(rb'"(\$ref|\$dynamicRef|\$recursiveRef|uniqueItems)"')
_BRANCHES = re.compile(rb'"(anyOf|oneOf)"')
_DEEPEST_BRANCHING_SEARCH = 8
"""Where alternatives recur, the time to find the field at fault can double with each level."""


class _Note:
    """A keyword that checks nothing."""

    def __init__(self, parent_schema: object, value: object, schema_path: object) -> None: ...

    def validate(self, instance: object) -> None: ...


class _Checker:
    def __init__(self, written: bytes) -> None:
        try:
            import jsonschema_rs
        except ModuleNotFoundError:
            raise missing_extra("checking a schema", "jsonschema-rs", "schema") from None
        schema = json.loads(written)
        if not isinstance(schema, dict | bool):
            raise ConfigurationError(f"a schema must be a mapping, not {type(schema).__name__}")
        self._error = jsonschema_rs.ValidationError
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                offline=True,
                validate_formats=False,
                keywords={"contentEncoding": _Note, "contentMediaType": _Note},
            )
        except self._error as error:
            raise _faulty_schema(error) from None
        self._declared = repr(schema)
        self._has_secrets = SENSITIVE in self._declared
        self._follows_any_depth = bool(_FOLLOWS_ANY_DEPTH.search(written))
        self._branches = bool(_BRANCHES.search(written))

    def violation(self, data: Mapping[str, Any]) -> str | None:
        data = data if isinstance(data, dict) else dict(data)
        # The validator has no limit of its own, and would overflow the stack.
        depth = _depth(data) if self._follows_any_depth else 0
        if depth > MAX_DEPTH:
            return "<root>: nests_too_deeply"
        locates = not self._branches or depth <= _DEEPEST_BRANCHING_SEARCH
        with suppress(ValueError):  # It cannot read a lone surrogate, nor quote a deep value.
            return self._violation(data, locates)
        try:
            readable = json.loads(_SURROGATE.sub("\ufffd", json.dumps(data, ensure_ascii=False)))
        except RecursionError:
            return "<root>: nests_too_deeply"
        except (TypeError, ValueError):
            return "<root>: not_json"
        with suppress(ValueError):
            return self._violation(readable, locates)
        return _SOMEWHERE

    def _violation(self, data: dict[str, Any], locates: bool) -> str | None:
        if self._validator.is_valid(data):
            return None
        try:
            if locates:
                self._validator.validate(data)
        except self._error as error:
            return self._describe(_deepest(error))
        return _SOMEWHERE

    def _describe(self, error: "ValidationError") -> str:
        """The validator's own messages quote the value, so only the path and keyword are used."""
        keyword, details = error.kind.name, error.kind.as_dict()
        steps = [self._shown(step) for step in error.instance_path]
        code = _CODES.get(keyword, f"breaks_{keyword}")
        if keyword == "required":
            steps.append(details["property"])
        elif keyword == "additionalProperties":
            name = details["unexpected"][0]
            steps.append(name if name.isidentifier() and not self._has_secrets else "*")
        elif keyword == "pattern" and "error" in details:
            code = "too_long_for_pattern"
        elif keyword == "type":
            code = _TYPE_CODES.get(",".join(details["types"]), "wrong_type")
        return f"{path_of(steps) or '<root>'}: {code}"

    def _shown(self, step: str | int) -> str | int:
        """Hide a name that is not in the schema, since a key can be personal data too."""
        return step if isinstance(step, int) or repr(step) in self._declared else "*"


compiled = lru_cache(maxsize=4096)(_Checker)


def _faulty_schema(error: "ValidationError") -> ConfigurationError:
    if error.kind.name == "$ref" and "Retrieval is disabled" in error.message:
        return ConfigurationError(
            "a schema refers to something outside it, and nothing is fetched: "
            f"copy the target into $defs ({error.message})"
        )
    where = path_of(error.instance_path) or "its root"
    return ConfigurationError(f"a schema is wrong at {where}: {error.message}")


def _depth(data: dict[str, Any]) -> int:
    """How deeply objects and arrays nest in a value, counted to one past the limit."""
    level: list[Any] = [data]
    depth = 0
    while level and depth <= MAX_DEPTH:
        depth += 1
        # By id, so that a value which contains itself does not multiply.
        inside = {
            id(value): value
            for holder in level
            for value in (holder.values() if isinstance(holder, dict) else holder)
            if isinstance(value, _CONTAINERS)
        }
        level = [*inside.values()]
    return depth


def _deepest(error: "ValidationError") -> "ValidationError":
    """Of alternatives that all failed, the one that got furthest is most likely the one meant."""
    branches = error.kind.as_dict().get("context", ())
    inner = [_deepest(branch[0]) for branch in branches if branch]
    return max([error, *inner], key=lambda each: len(each.instance_path))
