"""Where a pump and the lanes meet. Its deques are atomic, so only keys need a lock."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.worker.dispatch import Dispatcher

T = TypeVar("T")


class Tray:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.unstarted: deque[Delivery] = deque()
        self.load = 0
        """Deliveries put here and not yet collected or taken back."""
        self.bytes = 0
        self.quiet_since: float | None = None
        """When the queue was first found empty after its last useful delivery."""
        self._finished: deque[Settlement] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()

    def unfinished(self) -> int:
        return self.load - len(self._finished)

    def take(self) -> Delivery | None:
        """For a lane. None if the pump took the delivery back meanwhile."""
        try:
            return self.unstarted.popleft()
        except IndexError:
            return None

    def finish(self, settlement: Settlement) -> Delivery | None:
        """For a lane, which runs the returned delivery next, if there is one."""
        self._finished.append(settlement)
        # While lanes have more to do, results gather into one batch.
        if not self.unstarted:
            self._bell.put(None)
        return None

    def collect(self) -> list[Settlement]:
        finished = _drain(self._finished.popleft, len(self._finished))
        self.load -= len(finished)
        return finished

    def take_back(self, most: int | None) -> list[Delivery]:
        """The newest deliveries that no lane has started, or all of them, oldest first."""
        return _drain(self.unstarted.pop, len(self.unstarted) if most is None else most)[::-1]

    def take_back_halted(self) -> list[Delivery]:
        """Deliveries that must not run before one that was just collected has run again."""
        return []

    def ring(self) -> None:
        """Wake the pump. Safe in a signal handler."""
        self._bell.put(None)

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            self._bell.get(timeout=timeout)

    def silence(self) -> None:
        for _ in range(self._bell.qsize()):
            self._bell.get()


class KeyedTray(Tray):
    """Runs deliveries that share a key one at a time, in order.

    When one is retried or released, those behind it are released in the same batch, so that the
    transport can hand them all out again in their order.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._lock = threading.Lock()
        self._behind: dict[bytes, deque[Delivery]] = {}
        self._halting: set[bytes] = set()
        self._halted: set[bytes] = set()

    def take(self) -> Delivery | None:
        with self._lock:
            if not self.unstarted:
                return None
            delivery = self.unstarted.popleft()
            if delivery.key is not None:
                if delivery.key in self._behind:
                    self._behind[delivery.key].append(delivery)
                    return None
                self._behind[delivery.key] = deque()
            return delivery

    def finish(self, settlement: Settlement) -> Delivery | None:
        if (key := settlement.delivery.key) is None:
            return super().finish(settlement)
        with self._lock:
            self._finished.append(settlement)
            if settlement.action in (Action.RETRY, Action.RELEASE):
                self._halting.add(key)
            elif self._behind[key]:
                return self._behind[key].popleft()
            else:
                del self._behind[key]
        if self._halting or not self.unstarted:
            self.ring()
        return None

    def collect(self) -> list[Settlement]:
        with self._lock:
            self._halted, self._halting = self._halting, set()
            return super().collect()

    def take_back(self, most: int | None) -> list[Delivery]:
        with self._lock:
            lines = self._behind.values() if most is None else ()
            behind = [each for line in lines for each in _drain(line.popleft, len(line))]
            return behind + super().take_back(most)

    def take_back_halted(self) -> list[Delivery]:
        halted, self._halted = self._halted, set()
        if not halted:
            return []
        with self._lock:
            taken = [delivery for key in halted for delivery in self._behind.pop(key)]
            for delivery in super().take_back(None):
                (taken if delivery.key in halted else self.unstarted).append(delivery)
            return taken


def _drain(pop: Callable[[], T], most: int) -> list[T]:
    items = []
    with contextlib.suppress(IndexError):
        for _ in range(most):
            items.append(pop())
    return items
