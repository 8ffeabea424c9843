"""A long search or grouping, which goes on by one step whenever a page asks for it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from babelqueue.web.cache import FRESH_FOR, Cache, Read

_REST_FACTOR = 10
"""A finished result is kept for this many times as long as it took to read."""
_LONGEST_REST = 120.0
_FORGET_AFTER = 60.0
"""A result that no page has asked for in this time is too old to show or to go on from."""


class Steps(Protocol):
    @property
    def has_ended(self) -> bool: ...


T = TypeVar("T", bound=Steps)


@dataclass(frozen=True)
class Stream(Generic[T]):
    shown: T
    """The last finished result or, until there is one, the latest step."""
    latest: T
    seconds: float
    stepped_at: float

    @property
    def rest(self) -> float:
        return max(FRESH_FOR, min(_REST_FACTOR * self.seconds, _LONGEST_REST))

    @property
    def is_fresh(self) -> bool:
        return self.latest.has_ended and time.monotonic() - self.stepped_at < self.rest


def advance(cache: Cache, key: Hashable, step: Callable[[T | None], T]) -> Read[Stream[T]]:
    """`step` takes its own last result. When no page asks any more, the work stops."""

    def load(last: Stream[T] | None) -> Stream[T]:
        if last and last.is_fresh:
            return last
        if last and time.monotonic() - last.stepped_at > last.rest + _FORGET_AFTER:
            last = None
        unfinished = last if last and not last.latest.has_ended else None
        began = time.monotonic()
        latest, now = step(unfinished.latest if unfinished else None), time.monotonic()
        shown = last.shown if last and last.shown.has_ended and not latest.has_ended else latest
        return Stream(shown, latest, now - began + (unfinished.seconds if unfinished else 0), now)

    return cache.update(key, load, fresh_for=0)
