"""The limits that a handler can declare. `jobs/limits` enforces them."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

from babelqueue.core.signatures import is_async
from babelqueue.core.validation import check_count
from babelqueue.envelope.text import has_text
from babelqueue.exceptions import ConfigurationError, seconds

KeyFunction = Callable[[dict[str, Any]], object]

SHORTEST_PERIOD = 0.1
_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_RATE = re.compile(r"\s*([0-9][0-9_]{0,14})\s*/\s*([0-9]{1,4}(?:\.[0-9]+)?)?\s*([a-z]+)\s*")


class Limit:
    """Holds across all the workers that share a state store."""

    period = 0.0
    """The length of a rate limit's window, in seconds."""

    def __init__(self, count: int, key: KeyFunction | None, name: str | None) -> None:
        self.count = check_count(f"a {type(self).__name__}", count)
        if key is not None and (not callable(key) or is_async(key)):
            raise ConfigurationError(
                'the key of a limit must be a plain function, such as lambda data: data["customer"]'
            )
        if name is not None and not has_text(name):
            raise ConfigurationError(f"the name of a limit must be text, not {name!r}")
        self.key = key
        self.name = name
        self.scope = f"name {name}"
        """Limits that have the same scope and period count together."""


class RateLimit(Limit):
    """At most so many starts in any window, written as "10/s", "100/min" or "5/30s"."""

    def __init__(
        self, rate: str, *, key: KeyFunction | None = None, name: str | None = None
    ) -> None:
        match = _RATE.fullmatch(rate.lower()) if isinstance(rate, str) else None
        if not match or match[3] not in _UNITS:
            raise ConfigurationError(
                f'a RateLimit is written as "10/s", "100/min", "5/30s", "500/h" or "9000/d", '
                f"not {rate!r}"
            )
        super().__init__(int(match[1].replace("_", "")), key, name)
        self.period = float(match[2] or 1) * _UNITS[match[3]]
        if self.period < SHORTEST_PERIOD:
            raise ConfigurationError(f"a RateLimit's window must be {SHORTEST_PERIOD} s or longer")


class ConcurrencyLimit(Limit):
    """At most `count` running at once. A dead worker's slot is free after `lease`."""

    def __init__(
        self,
        count: int,
        *,
        key: KeyFunction | None = None,
        name: str | None = None,
        lease: float | timedelta | None = None,
    ) -> None:
        super().__init__(count, key, name)
        self.lease = None if lease is None else seconds("lease", lease)
        if self.lease is not None and self.lease < 1:
            raise ConfigurationError("a ConcurrencyLimit's lease must be 1 s or longer")


def check_limits(limits: Sequence[Limit], urn: str, others: Iterable[Limit]) -> list[Limit]:
    """A handler's limits, each with its scope. `others` are those of the app's other handlers."""
    if not isinstance(limits, Sequence) or not all(isinstance(each, Limit) for each in limits):
        raise ConfigurationError('limits must be a list, such as [RateLimit("10/s")]')
    checked: list[Limit] = []
    for limit in map(copy.copy, limits):
        if limit.name is None:
            # Not its place in the whole list, so that adding a limit does not reset the others.
            alike = [each for each in checked if each.name is None and each.period == limit.period]
            limit.scope = f"urn {len(alike)} {urn}"
        checked.append(limit)
    counts: dict[tuple[str, float], int] = {}
    for limit in (*others, *checked) if checked else ():
        if counts.setdefault((limit.scope, limit.period), limit.count) != limit.count:
            raise ConfigurationError(
                f"the limits named {limit.name!r} allow different numbers; share one object"
            )
    return checked
