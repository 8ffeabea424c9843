"""Splits a JSON object into its members as written, repeats included.

msgspec does it for compact JSON. But it keeps only the last of a repeated name, refuses escaped
lone surrogates and forgets how a name was spelt. The standard library's scanner does the rest.
"""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct

JSON_SPACE = " \t\n\r"
DOUBLE_DIGITS = 309
"""An integer with fewer digits always fits a double."""

_PUNCTUATION = re.compile(r"[ \t\n\r]*([{}:,]?)[ \t\n\r]*")


class Member(Struct, gc=False):
    name: str
    written_name: str
    written_value: str
    decoded: Any = UNSET

    @property
    def value(self) -> Any:
        """May raise `RecursionError`."""
        if self.decoded is UNSET:
            self.decoded = _scan(self.written_value)[0]
        return self.decoded


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _integer(digits: str) -> int | float:
    # Python refuses very long integers, and converts long ones in quadratic time.
    return int(digits) if len(digits) <= 4000 else math.inf


_scan = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=_integer).raw_decode
_skim = msgspec.json.Decoder(dict[str, Raw]).decode


def split(text: str) -> list[Member]:
    """Raises `ValueError` unless `text` is exactly one JSON object, or `RecursionError`."""
    try:
        skimmed = _skim(text)
    except (msgspec.DecodeError, ValueError):
        return _scan_members(text)
    members = [Member(name, f'"{name}"', str(raw, "utf-8")) for name, raw in skimmed.items()]
    # Spaces, repeats and escapes in names all make the text longer than its parts.
    compact = 1 + sum([len(m.name) + len('"":,') + len(m.written_value) for m in members])
    return members if len(text) == compact else _scan_members(text)


def join(members: Iterable[Member]) -> str:
    parts = [part for m in members for part in (",", m.written_name, ":", m.written_value)]
    return "".join(["{", *parts[1:], "}"])


def _scan_members(text: str) -> list[Member]:
    members: list[Member] = []
    _, at = _expect(text, 0, "{")
    if text.startswith("}", at):
        mark, at = _expect(text, at, "}")
    else:
        mark = ","
    while mark == ",":
        if not text.startswith('"', at):
            raise ValueError(f"expected a member name at character {at}")
        name, name_end = _scan(text, at)
        _, start = _expect(text, name_end, ":")
        value, end = _scan(text, start)
        members.append(Member(name, text[at:name_end], text[start:end], value))
        mark, at = _expect(text, end, ",}")
    if at != len(text):
        raise ValueError(f"there is more after the object, at character {at}")
    return members


def _expect(text: str, at: int, marks: str) -> tuple[str, int]:
    match = _PUNCTUATION.match(text, at)
    if not match or not match[1] or match[1] not in marks:
        raise ValueError(f"expected {' or '.join(map(repr, marks))} at character {at}")
    return match[1], match.end()
