"""One queue's deliveries on their way from its pump to the executor, and their results back."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from babelqueue.core.batching import pop_all
from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.monitoring.activity import QueueCounts

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class Buffer:
    """The executor calls `take` and `finish`, and the pump the rest. Deques need no lock."""

    blocked = blocked_bytes = 0
    """How much is parked, or is waiting behind a running delivery with the same key."""
    offer: Callable[["Buffer", int], None]
    """Set by the pump: tells the executor that there are so many more to take."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.counts = QueueCounts(Feature.BROWSING in dispatcher.session.transport.traits.features)
        self.ready: deque[Delivery] = deque()
        self.finished: deque[Settlement] = deque()
        self.load = 0
        """Deliveries that were put here, and have not been collected or taken back."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.RLock()
        self._parked: dict[Delivery, Future[None]] = {}
        """Deliveries that wait here, on no thread, until middleware resumes them."""
        dispatcher.policy.scope.upcoming = self.upcoming

    def upcoming(self, delivery: Delivery) -> list[Delivery]:
        return list(self.ready.copy())

    def take(self) -> Delivery | None:
        """None if the pump took the delivery back meanwhile."""
        try:
            return self.ready.popleft()
        except IndexError:
            return None

    def finish(self, settlement: Settlement) -> Delivery | None:
        """The caller must run the returned delivery next, if there is one."""
        if settlement.resumed:
            self._park(settlement.delivery, settlement.resumed)
        else:
            self.finished.append(settlement)
        # While there is more to run, results gather into one batch.
        if not self.ready:
            self._wakeups.put(None)
        return None

    def collect(self) -> list[Settlement]:
        return pop_all(self.finished)

    def take_back(self, count: int) -> list[Delivery]:
        """Up to that many of the newest ready deliveries, oldest first."""
        return _pop_up_to(self.ready.pop, count)[::-1]

    def take_back_everything(self) -> list[Delivery]:
        with self._lock:
            parked = [*filter(self._unpark, list(self._parked))]
        return parked + self.take_back(len(self.ready))

    def take_back_halted(self) -> list[Delivery]:
        """Deliveries that must not run before one that was just collected has run again."""
        return []

    def resume_keys(self, credit: int) -> int:
        """Let that many more blocked deliveries start. Returns how many to offer the executor."""
        return 0

    def wake(self) -> None:
        """Wake the pump. Safe in a signal handler."""
        self._wakeups.put(None)

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            self._wakeups.get(timeout=timeout)

    def clear_wakeups(self) -> None:
        for _ in range(self._wakeups.qsize()):
            self._wakeups.get()

    def _park(self, delivery: Delivery, resumed: "Future[None]") -> None:
        with self._lock:
            self._parked[delivery] = resumed
            self.blocked += 1
            self.blocked_bytes += len(delivery.body)
        resumed.add_done_callback(lambda _: self._resume(delivery))

    def _resume(self, delivery: Delivery) -> None:
        with self._lock:
            if self._unpark(delivery):
                self.ready.appendleft(delivery)
                self.offer(self, 1)

    def _unpark(self, delivery: Delivery) -> bool:
        """False if the pump has taken it back already."""
        if not (resumed := self._parked.pop(delivery, None)):
            return False
        resumed.cancel()  # Tells the middleware, unless that has resumed it.
        self.blocked -= 1
        self.blocked_bytes -= len(delivery.body)
        return True


class KeyedBuffer(Buffer):
    """Runs deliveries that share a key one at a time, in order.

    When one is retried or released, its key is halted: those behind it are released in the same
    batch, so that the transport can hand them all out again in their order.

    Very many may wait behind a key, and all that run before a settlement would repeat after a
    crash. So keys pause when they have used up the credit that the last settlement gave them.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._behind: dict[bytes, deque[Delivery]] = {}
        """For each key that is running, paused or halted, the deliveries that wait for it."""
        self._halting: set[bytes] = set()
        """Keys that were halted since the last `collect`."""
        self._halted: set[bytes] = set()
        """Those whose settlements the pump has collected, for `take_back_halted`."""
        self._credit = 0
        self._paused: deque[bytes] = deque()
        """Keys that wait for credit."""
        self._resumed: deque[bytes] = deque()
        """Keys that have credit again, and wait for a thread."""

    def upcoming(self, delivery: Delivery) -> list[Delivery]:
        with self._lock:
            behind = self._behind.get(delivery.key, ()) if delivery.key is not None else ()
            return [*islice(behind, self._credit), *self.ready.copy()]

    def take(self) -> Delivery | None:
        with self._lock:
            if self._resumed:
                return self._next_of(self._resumed.popleft())
            delivery = super().take()
            if delivery is None or delivery.key is None:
                return delivery
            if delivery.key not in self._behind:
                self._behind[delivery.key] = deque()
                return delivery
            self._behind[delivery.key].append(delivery)
            self.blocked += 1
            self.blocked_bytes += len(delivery.body)
        if not self.ready:
            self.wake()
        return None

    def finish(self, settlement: Settlement) -> Delivery | None:
        if (key := settlement.delivery.key) is None:
            return super().finish(settlement)
        with self._lock:
            self.finished.append(settlement)
            if settlement.action in (Action.RETRY, Action.RELEASE):
                self._halting.add(key)
            elif following := self._next_of(key):
                return following
        if self._halting or self._paused or not self.ready:
            self.wake()
        return None

    def resume_keys(self, credit: int) -> int:
        with self._lock:
            self._credit = credit
            count = min(len(self._paused), credit)
            self._resumed += _pop_up_to(self._paused.popleft, count)
            return count

    def collect(self) -> list[Settlement]:
        with self._lock:
            self._halted, self._halting = self._halting, set()
            return super().collect()

    def take_back(self, count: int) -> list[Delivery]:
        with self._lock:
            return super().take_back(count)

    def take_back_everything(self) -> list[Delivery]:
        with self._lock:
            lines = self._behind.values()
            blocked = [each for line in lines for each in self._unblock(line, len(line))]
            blocked += filter(self._unpark, list(self._parked))
            return blocked + super().take_back(len(self.ready))

    def take_back_halted(self) -> list[Delivery]:
        halted, self._halted = self._halted, set()
        if not halted:
            return []
        with self._lock:
            lines = [self._behind.pop(key) for key in halted]
            taken = [each for line in lines for each in self._unblock(line, len(line))]
            for delivery in super().take_back(len(self.ready)):
                (taken if delivery.key in halted else self.ready).append(delivery)
            return taken

    def _next_of(self, key: bytes) -> Delivery | None:
        if not self._behind[key]:
            del self._behind[key]
        elif not self._credit:
            self._paused.append(key)
        else:
            self._credit -= 1
            return self._unblock(self._behind[key], 1)[0]
        return None

    def _unblock(self, line: deque[Delivery], count: int) -> list[Delivery]:
        taken = _pop_up_to(line.popleft, count)
        self.blocked -= count
        self.blocked_bytes -= sum([len(delivery.body) for delivery in taken])
        return taken


def _pop_up_to(pop: Callable[[], T], most: int) -> list[T]:
    items = []
    with contextlib.suppress(IndexError):
        for _ in range(most):
            items.append(pop())
    return items
