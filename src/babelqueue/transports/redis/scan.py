"""Reads a ready list in place, and removes from it.

Redis walks a list to remove from its middle, so a scan removes only near the head. It first rotates
the entries that it has passed to the tail, and `close` rotates the rest to restore the order. Every
message is in the list at every moment, so a crash can change nothing but the order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery
from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Scan
from babelqueue.transports.redis import frames
from babelqueue.transports.redis.layouts import Layout
from babelqueue.transports.redis.scripts import BATCH_MESSAGES


class RedisScan(Scan):
    """A receipt is the value as it is in the list. `run` takes a step of scan.lua."""

    def __init__(self, queue: str, layout: Layout, run: Callable[..., Any]) -> None:
        self._queue = queue
        self._layout = layout
        self._run = run
        self._unread: int = run("length")
        self._passed = 0
        """How many entries lie before the latest batch."""
        self._in_batch = 0
        self._has_rotated = False

    def __iter__(self) -> Iterator[list[Delivery]]:
        while self._unread:
            self._passed += self._in_batch
            self._in_batch = 0
            values = self._run("read", self._passed, min(BATCH_MESSAGES, self._unread), BATCH_BYTES)
            if not values:
                return
            self._in_batch = len(values)
            self._unread -= len(values)
            batch = [Delivery(value, value) for value in values]
            if self._layout.headers:
                frames.unframe(batch)
            yield batch

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if not deliveries:
            return
        # Near the head, removal is cheap without a rotation, which would misplace new arrivals.
        if self._passed > BATCH_MESSAGES:
            self._has_rotated = True
            self._rotate()
        values = [delivery.receipt for delivery in deliveries]
        removed = self._run("remove", self._passed + self._in_batch, *values)
        self._in_batch -= removed
        if removed < len(values):
            raise TransportError(
                f"another program is taking messages from {self._queue!r}; "
                "let it finish or stop it, and try again"
            )

    def remove_all(self, note: Callable[[list[Delivery]], object]) -> int:
        """Unlike `remove`, it lets workers take messages meanwhile."""
        total = 0
        for batch in self:
            note(batch)
            total += self._run("remove", len(batch), *[delivery.receipt for delivery in batch])
            self._in_batch = 0
        return total

    def close(self) -> None:
        if self._has_rotated:
            self._has_rotated = False
            self._passed += self._in_batch + self._unread
            with suppress(TransportError):
                self._rotate()

    def _rotate(self) -> None:
        while step := min(self._passed, BATCH_MESSAGES):
            self._passed -= self._run("rotate", step, BATCH_BYTES)
