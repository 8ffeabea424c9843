"""A long search or grouping, which goes on by one step whenever a page asks for it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from babelqueue.web.cache import FRESH_FOR, Cache, Read

_REST_FACTOR = 10
"""A finished result is kept for this many times as long as it took to read."""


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
    def is_fresh(self) -> bool:
        rest = max(FRESH_FOR, _REST_FACTOR * self.seconds)
        return self.latest.has_ended and time.monotonic() - self.stepped_at < rest


def advance(cache: Cache, key: Hashable, step: Callable[[T | None], T]) -> Read[Stream[T]]:
    """`step` takes its own last result. When no page asks any more, the work stops."""
    last: Stream[T] | None = cache.last_value(key)

    def load() -> Stream[T]:
        if last and last.is_fresh:
            return last
        unfinished = last if last and not last.latest.has_ended else None
        began = time.monotonic()
        latest, now = step(unfinished.latest if unfinished else None), time.monotonic()
        shown = last.shown if last and last.shown.has_ended and not latest.has_ended else latest
        return Stream(shown, latest, now - began + (unfinished.seconds if unfinished else 0), now)

    return cache.read(key, load, fresh_for=0)
