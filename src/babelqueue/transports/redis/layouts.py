"""The two ways of keeping a queue in Redis: which keys, which values and which scores."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

from babelqueue.core.messages import Outgoing
from babelqueue.transports.redis.frames import frame
from babelqueue.transports.redis.scripts import BATCH_MESSAGES, Scripts

Place = Literal["tail", "head", "delayed"]

_SHORT_DELAY = 2.0
"""Seconds. An idle consumer polls often enough to find a longer delay before it is over."""
_TOKEN_ENDS = [b"%06x:" % position for position in range(1, BATCH_MESSAGES + 1)]


class Keys(NamedTuple):
    """One queue's keys, in the order that scripts take them."""

    ready: str
    leases: str
    delayed: str
    companion: str
    """The :processing list in the list layout, and the :notify list in Laravel's."""
    lapses: str
    delayed_notify: str
    """Gets a token when a message is delayed only briefly, to wake idle consumers."""


class Layout(ABC):
    name: str
    headers: bool
    retries_wait_in_delayed: bool
    """Whether a retry goes through the delayed set even when it has no delay."""
    has_processing_list: bool
    """Whether reserved messages are in a list, apart from their leases."""
    prefix = ""
    scripts: Scripts

    @abstractmethod
    def keys(self, queue: str) -> Keys: ...

    @abstractmethod
    def ready_keys(self, queue: str) -> tuple[str, ...]:
        """The keys that a write to the ready list touches."""

    @abstractmethod
    def due_at(self, now: float, delay: float) -> float: ...

    @abstractmethod
    def members(self, values: list[bytes], leased: list[Any], prefix: str) -> list[bytes]:
        """The values as they are in the lease set. `leased` is from the Lua `layout.lease`."""

    def delayed_keys(self, queue: str, shortest_delay: float) -> tuple[str, ...]:
        """The keys that a write to the delayed set touches."""
        keys = self.keys(queue)
        is_short = shortest_delay < _SHORT_DELAY
        return (keys.delayed, keys.delayed_notify) if is_short else (keys.delayed,)

    def queue_of(self, key: str, *, is_list: bool) -> str | None:
        """The queue whose messages a list or sorted set with this name would hold."""
        if key.endswith(":notify") or not key.startswith(self.prefix):
            return None
        suffixes = (":processing", "") if is_list else (":delayed", ":reserved")
        for suffix in suffixes:
            queue = self._name_in(key.removeprefix(self.prefix).removesuffix(suffix))
            if queue and key.endswith(suffix) and key in self.keys(queue):
                return queue
        return None

    def _name_in(self, written: str) -> str:
        return written

    def slot(self, key: str) -> int:
        """One script may touch only keys of the same slot."""
        return 0

    def value(self, message: Outgoing) -> bytes:
        if message.headers and self.headers:
            return frame(message.body, message.headers)
        return message.body


class ListLayout(Layout):
    name = "Redis"
    headers = True
    retries_wait_in_delayed = False
    has_processing_list = True
    scripts = Scripts("list_layout")

    def keys(self, queue: str) -> Keys:
        return Keys(
            ready=queue,
            leases=f"{queue}:processing:deadlines",
            delayed=f"{queue}:delayed",
            companion=f"{queue}:processing",
            lapses=f"{queue}:lapses",
            delayed_notify=f"{queue}:delayed:notify",
        )

    def ready_keys(self, queue: str) -> tuple[str, ...]:
        return (queue,)

    def due_at(self, now: float, delay: float) -> float:
        return now + delay

    def members(self, values: list[bytes], leased: list[Any], prefix: str) -> list[bytes]:
        start = prefix.encode()
        return [start + end + value for end, value in zip(_TOKEN_ENDS, values, strict=False)]


class LaravelLayout(Layout):
    name = "Redis (Laravel layout)"
    headers = False
    retries_wait_in_delayed = True
    has_processing_list = False
    scripts = Scripts("attempts", "laravel_layout")

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def keys(self, queue: str) -> Keys:
        key = self.prefix + queue
        return Keys(
            ready=key,
            leases=f"{key}:reserved",
            delayed=f"{key}:delayed",
            companion=f"{key}:notify",
            lapses=f"{key}:lapses",
            delayed_notify=f"{key}:delayed:notify",
        )

    def ready_keys(self, queue: str) -> tuple[str, ...]:
        key = self.prefix + queue
        return key, f"{key}:notify"

    def due_at(self, now: float, delay: float) -> float:
        return math.floor(now) + math.ceil(delay)

    def members(self, values: list[bytes], leased: list[Any], prefix: str) -> list[bytes]:
        return [
            each if isinstance(each, bytes) else value[: each[0]] + each[1]
            for value, each in zip(values, leased, strict=True)
        ]
