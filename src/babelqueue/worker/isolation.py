"""Crash isolation: finding the one message that kills its worker, and blaming no other.

When a worker dies, the lease of everything that it held expires, so an expiry is only a suspicion.
The more expiries a message has had, the less may run beside it, until it runs alone. A run alone
is counted as a crash before it starts, and the count is taken back if the worker survives it or
is asked to stop. Only those crashes make a dead letter.
"""

import logging
import math
from collections.abc import Callable, Sequence

from babelqueue.core.messages import Delivery
from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.consumer import CrashCounter
from babelqueue.worker.gates import Gate

log = logging.getLogger("babelqueue.worker")

SUSPECT_LAPSES = 2
"""After this many lease expiries, a worker prefetches nothing beside a message."""
ISOLATED_LAPSES = 5
"""After this many, the message runs alone at any concurrency."""
FATAL_CRASHES = 3


def group_size(lapses: int, concurrency: int) -> float:
    """How many messages a worker may hold while one of them has had that many lease expiries."""
    if lapses < SUSPECT_LAPSES:
        return math.inf
    if lapses >= ISOLATED_LAPSES:
        return 1
    # A quarter as many for each further expiry.
    return max(concurrency // int(4 ** (lapses - SUSPECT_LAPSES)), 1)


class Isolation(Gate):
    """Shared by a worker's queues. `Capacity` calls it under its lock."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.waiting: Delivery | None = None
        """A suspect that the worker keeps until enough of its other work has finished.

        If it were given back, it would make each worker in turn stop and wait.
        """
        self._group_sizes: dict[Delivery, float] = {}
        """Of the suspects that have been admitted."""

    def allowance(self, load: int) -> float:
        return 0 if self.waiting else min(self._group_sizes.values(), default=math.inf) - load

    def admit(self, deliveries: Sequence[Delivery], load: int) -> int:
        """How many may run, from the first. The one after those may be kept as `waiting`."""
        if not deliveries or self.waiting not in (None, deliveries[0]):
            return 0
        self.waiting = None
        if not self._group_sizes and max([each.lapses for each in deliveries]) < SUSPECT_LAPSES:
            return len(deliveries)
        most = min(self._group_sizes.values(), default=math.inf)
        for position, delivery in enumerate(deliveries):
            size = group_size(delivery.lapses, self.concurrency)
            most = min(most, size)
            if load + position >= most:
                self.waiting = delivery if size < math.inf else None
                return position
            if size < math.inf:
                self._group_sizes[delivery] = size
        return len(deliveries)

    def forget(self, deliveries: Callable[[], Sequence[Delivery]]) -> None:
        """`deliveries` is called only if there are suspects, which is rare."""
        for delivery in deliveries() if self._group_sizes else ():
            self._group_sizes.pop(delivery, None)


class IsolatedRuns:
    """Counts the crashes of one queue's messages that run alone."""

    def __init__(self, queue: str, counter: Callable[[], CrashCounter]) -> None:
        self.running: dict[Delivery, CrashCounter] = {}
        self._queue = queue
        self._counter = counter

    def begin(self, delivery: Delivery) -> None:
        """Set its `crashes`, and count this run as one more until it ends."""
        try:
            self.running[delivery] = counter = self._counter()
            delivery.crashes = counter.read(delivery)
            if delivery.crashes < FATAL_CRASHES:
                counter.write(delivery, delivery.crashes + 1)
        except BabelQueueError as error:
            self._warn(error)

    def end(self, delivery: Delivery, has_outcome: bool) -> None:
        """This run was no crash. If its handler returned or raised, earlier ones are void too."""
        if counter := self.running.pop(delivery, None):
            try:
                counter.write(delivery, 0 if has_outcome else delivery.crashes)
            except BabelQueueError as error:
                self._warn(error)

    def excuse(self) -> None:
        """The worker is stopping, so if it is killed now, no message is the cause."""
        for delivery in list(self.running):
            self.end(delivery, has_outcome=False)

    def _warn(self, error: BabelQueueError) -> None:
        log.warning("could not count the crashes of a message on %r: %s", self._queue, error)
