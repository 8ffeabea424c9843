"""Puts dead letters together whose errors differ only in numbers and ids."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from babelqueue.admin.text import clipped
from babelqueue.redrive import DeadLetter

MAX_GROUPS = 1_000
_CAUSE_LENGTH = 160
_NUMBER_OR_ID = re.compile(
    r"""
    \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b   # a UUID
    | (?<![^\W_])(?=[A-Za-z]*[0-9])[A-Za-z0-9]{8,}             # a hash, an address, cus_9s6XKzkN
    | \b[0-9a-f]*[0-9][0-9a-f]*\b                              # short hexadecimal
    | [0-9]+(?:[.,:-][0-9]+)*
    """,
    re.VERBOSE,
)
_RUN_OF_NUMBERS = re.compile(r"#(?:[.,:-]#)+")


@dataclass
class Group:
    """Dead letters with the same URN, reason and error. Times are Unix milliseconds."""

    count: int
    urn: str
    reason: str
    error: str
    """With # for each number or id, unless they all have the same text."""
    example_id: str
    last_failed_at: int | None = None
    first_failed_at: int | None = None
    key: str | None = None
    """For `Selection.group`. None for "all the others", which cannot be selected."""
    example_ref: str = ""
    exception: str = ""


class Groups:
    def __init__(self, earlier: Iterable[Group] = ()) -> None:
        self._groups = {group.key: replace(group) for group in earlier}

    def add(self, letter: DeadLetter, ref: str = "") -> None:
        error, pattern = cause_of(letter), _pattern_of(letter)
        key: str | None = _key(letter.urn, letter.reason, pattern)
        urn, reason = clipped(letter.urn, 500), clipped(letter.reason, 100)
        if key not in self._groups and len(self._groups) >= MAX_GROUPS:
            key, urn, reason = None, "*", "*"
            error = pattern = "all the others"
        if (group := self._groups.get(key)) is None:
            group = Group(0, urn, reason, error, id_of(letter), key=key, example_ref=ref)
            group.exception = clipped(letter.exception, _CAUSE_LENGTH) if key else ""
            self._groups[key] = group
        group.count += 1
        if group.error != error:
            group.error = pattern
        if (time := letter.failed_at) is not None:
            if group.first_failed_at is None or time < group.first_failed_at:
                group.first_failed_at = time
            if group.last_failed_at is None or time > group.last_failed_at:
                group.last_failed_at = time

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: -group.count)


def id_of(letter: DeadLetter) -> str:
    """Poison may have no id, so it gets a digest of its body instead."""
    return letter.id or f"body-{hashlib.sha256(letter.body).hexdigest()[:16]}"


def cause_of(letter: DeadLetter) -> str:
    """The exception and its message, in one short line."""
    return _one_line(letter.exception, letter.error)


def group_key(letter: DeadLetter) -> str:
    return _key(letter.urn, letter.reason, _pattern_of(letter))


def _pattern_of(letter: DeadLetter) -> str:
    if letter.error == letter.exception:
        return cause_of(letter)
    # The exception keeps its digits, as in Http404. Ids go before the text is cut to length, or
    # their lengths would decide where it ends.
    error = _NUMBER_OR_ID.sub("#", letter.error[: 5 * _CAUSE_LENGTH])
    return _one_line(letter.exception, _RUN_OF_NUMBERS.sub("#", error))


def _one_line(exception: str, error: str) -> str:
    cause = ": ".join(dict.fromkeys(filter(None, (exception, error))))
    return clipped(" ".join(cause.split()), _CAUSE_LENGTH)


def _key(*parts: str) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
