"""One case of a suite, and the two ways in which it can fail to pass."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.schemas import violation
from conformance.values import body_of, matches, shown

_DESCRIPTIVE_FIELDS = {"name", "description", "reason"}
_REQUIRED = object()


class Failed(Exception):
    """The SDK and the case disagree, or the runner does not understand the case."""


class Skipped(Exception):
    """The case needs a server that is not there, or a binding that this SDK lacks."""


class Fields:
    """A case's members. Remembers which were read, so that none is silently ignored."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        self._members = members
        self._unread = members.keys() - _DESCRIPTIVE_FIELDS

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def take(self, name: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(name)
        if name not in self and default is _REQUIRED:
            raise Failed(f"the case has no {name!r}")
        return self._members.get(name, default)

    def require(self, name: str, actual: Any) -> None:
        """The member `name` is the expected value of `actual`."""
        compare(name, self.take(name), actual)

    def observe(self, **actual: Any) -> None:
        """The member `expect` holds expected values for one or more of these."""
        expected = self.take("expect")
        if not expected:
            raise Failed("the case expects nothing")
        for name, value in expected.items():
            if name not in actual:
                raise Failed(f"expected {name}, but there is only {shown(actual)}")
            compare(name, value, actual[name])

    def refuse_unread(self) -> None:
        if self._unread:
            raise Failed(f"the runner does not understand {', '.join(sorted(self._unread))}")


class Case(Fields):
    def __init__(
        self,
        folder: Path,
        section: str,
        block: str,
        id: str,
        members: Mapping[str, Any],
        schema: Any = None,
    ) -> None:
        super().__init__(members)
        self.folder = folder
        self.section = section
        self.block = block
        """The sub-block's key, or "" for a case in the section's own `cases`."""
        self.id = id
        self.schema = schema
        """The `schema` of its sub-block or section."""

    def body(self) -> bytes:
        for name in ("file", "envelope_file"):
            if name in self:
                return Path(self.folder, self.take(name)).read_bytes()
        return body_of(self.take("body"))

    def require_envelope_schema(self, body: bytes) -> None:
        schema = self.folder / "schema/message-envelope.schema.json"
        if problem := violation(json.loads(body), schema):
            raise Failed(f"{shown(body)} breaks the suite's envelope schema: {problem}")


def compare(name: str, expected: Any, actual: Any) -> None:
    if not matches(expected, actual):
        raise Failed(f"{name} differs\nexpected {shown(expected)}\n  actual {shown(actual)}")
