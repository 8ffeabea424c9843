"""Strict or weighted order among a worker's queues, which is priority for any broker."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from babelqueue.core.validation import check_count
from babelqueue.exceptions import ConfigurationError

Order = Literal["strict"] | Mapping[str, int] | None

_EMPTY_FOR = 0.02
"""How long an empty queue counts as such after its pump last looked."""
_LONGEST_SILENCE = 5.0
"""A queue that has given no message, or has not been asked, for this long holds up no other."""
_LEAD = 0.05
"""A weighted queue's batch is at most this share of all that it has had, so that the weights hold
from the first messages, and batches still grow."""


def check_order(order: Order, queues: Sequence[str]) -> None:
    if isinstance(order, Mapping):
        for queue, weight in order.items():
            check_count(f"the weight of {queue!r}", weight)
        if mismatched := order.keys() ^ set(queues):
            raise ConfigurationError(
                f"order must give a weight to each of the worker's queues, and to no other; "
                f"check {min(mismatched, key=str)!r}"
            )
    elif order not in (None, "strict"):
        raise ConfigurationError(
            f'order must be "strict" or a weight for each queue, not {order!r}'
        )


class QueueOrder:
    """Thread-safe. A queue may reserve only while each queue that goes before it is empty."""

    def __init__(
        self,
        order: Order,
        queues: Sequence[str],
        wake: Callable[[str], None],
        clock: Callable[[], float],
    ) -> None:
        self._weights = order if isinstance(order, Mapping) else None
        self._wake = wake
        self._clock = clock
        self._ranks = {name: 0.0 if self._weights else float(at) for at, name in enumerate(queues)}
        """The lowest goes first. Under weights, it rises with each message by 1 / weight."""
        self._taken = dict.fromkeys(queues, 0)
        self._empty_until = dict.fromkeys(queues, 0.0)
        self._had_message_at: dict[str, float] = {}
        self._asked_at = dict.fromkeys(queues, clock())
        self._waiting: set[str] = set()
        self._lock = threading.Lock()

    def allowance(self, queue: str) -> float:
        """How many it may reserve now. After a 0, its pump is woken when that may have changed."""
        with self._lock:
            self._asked_at[queue] = now = self._clock()
            if any(
                rank < self._ranks[queue]
                and self._empty_until[other] < now < self._asked_at[other] + _LONGEST_SILENCE
                for other, rank in self._ranks.items()
            ):
                self._waiting.add(queue)
                return 0
            return max(int(self._taken[queue] * _LEAD), 1) if self._weights else math.inf

    def may_poll(self, queue: str) -> bool:
        """Whether it is still known to be empty, so that others may go on while its pump waits."""
        with self._lock:
            return self._clock() <= self._empty_until[queue]

    def expects_messages(self, queue: str) -> bool:
        """Whether an empty `reserve` may be only a pause in a backlog that the broker pushes."""
        with self._lock:
            now = self._clock()
            silence = now - self._had_message_at.setdefault(queue, now)
            return not self._empty_until[queue] and silence < _LONGEST_SILENCE

    def step_aside(self, queue: str) -> None:
        """For a pump that waits on an empty queue, or cannot reserve."""
        with self._lock:
            self._empty_until[queue] = math.inf
            self._wake_waiting()

    def note_reserve(self, queue: str, count: int) -> None:
        with self._lock:
            now, ranks = self._clock(), self._ranks
            if count:
                if self._weights:
                    if self._empty_until[queue]:  # An idle queue saves up no turns.
                        ranks[queue] = max(ranks.values())
                    ranks[queue] += count / self._weights[queue]
                self._taken[queue] += count
                self._had_message_at[queue], self._empty_until[queue] = now, 0.0
            else:
                self._empty_until[queue] = now + _EMPTY_FOR
            self._wake_waiting()

    def _wake_waiting(self) -> None:
        while self._waiting:
            self._wake(self._waiting.pop())
