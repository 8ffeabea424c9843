"""The two ways of keeping a queue in Redis: which keys, which values and which scores."""

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from babelqueue.core.messages import Outgoing
from babelqueue.transports.redis.frames import frame
from babelqueue.transports.redis.scripts import Scripts

Place = Literal["tail", "head", "delayed"]


class Keys(NamedTuple):
    """One queue's keys, in the order that scripts take them."""

    ready: str
    leases: str
    delayed: str
    companion: str
    lapses: str


class Layout(ABC):
    name: str
    headers: bool
    retries_wait_in_delayed: bool
    """Whether a retry goes through the delayed set even when it has no delay."""
    scripts: Scripts

    @abstractmethod
    def keys(self, queue: str) -> Keys: ...

    @abstractmethod
    def destination(self, queue: str, place: Place) -> tuple[str, ...]:
        """The keys that a write to this place touches."""

    @abstractmethod
    def due_at(self, now: float, delay: float) -> float: ...

    def share_a_script(self, key: str, other: str) -> bool:
        """Whether one script may touch both keys."""
        return True

    def value(self, message: Outgoing) -> bytes:
        if message.headers and self.headers:
            return frame(message.body, message.headers)
        return message.body


class ListLayout(Layout):
    name = "Redis"
    headers = True
    retries_wait_in_delayed = False
    scripts = Scripts("list_layout")

    def keys(self, queue: str) -> Keys:
        processing = f"{queue}:processing"
        return Keys(
            queue, f"{processing}:deadlines", f"{queue}:delayed", processing, f"{queue}:lapses"
        )

    def destination(self, queue: str, place: Place) -> tuple[str, ...]:
        return (self.keys(queue).delayed if place == "delayed" else queue,)

    def due_at(self, now: float, delay: float) -> float:
        return now + delay


class LaravelLayout(Layout):
    name = "Redis (Laravel layout)"
    headers = False
    retries_wait_in_delayed = True
    scripts = Scripts("attempts", "laravel_layout")

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def keys(self, queue: str) -> Keys:
        key = self._prefix + queue
        return Keys(key, f"{key}:reserved", f"{key}:delayed", f"{key}:notify", f"{key}:lapses")

    def destination(self, queue: str, place: Place) -> tuple[str, ...]:
        key = self._prefix + queue
        return (f"{key}:delayed",) if place == "delayed" else (key, f"{key}:notify")

    def due_at(self, now: float, delay: float) -> float:
        return math.floor(now) + math.ceil(delay)
