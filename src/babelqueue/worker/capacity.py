"""Shares what a worker may hold among its queues.

A pump books room before it reserves, so that queues cannot all spend the same room. Pumps that
find none are served in turn.
"""

import threading
from collections.abc import Callable, Sequence

from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.worker.buffer import Buffer
from babelqueue.worker.gates import Gate, Quota
from babelqueue.worker.isolation import Isolation
from babelqueue.worker.prefetch import Prefetch

_AWAY_SECONDS = 0.1
"""A pump that is first in line and stays away this long, at a slow broker, loses its place."""


class Capacity:
    """Thread-safe. No call takes longer for the number of queues."""

    def __init__(
        self,
        prefetch: Prefetch,
        isolation: Isolation,
        quota: Quota,
        gates: Sequence[Gate],
        clock: Callable[[], float],
    ) -> None:
        self.prefetch = prefetch
        self.isolation = isolation
        self.load = 0
        """The sum of the buffers' loads."""
        self.deliveries = 0
        self._quota = quota
        self._gates = [quota, *gates]
        self._booked = 0
        self._line: dict[Buffer, None] = {}
        """The buffers whose pumps wait for room, in their order."""
        self._clock = clock
        self._first_seen_at = 0.0
        """When the first in line last asked for room, or became the first."""
        self._lock = threading.Lock()

    def book(self, buffer: Buffer, most: float) -> int | None:
        """Book up to `most` places, which `admit` frees. None if it must wait to be woken.

        The pump of an empty queue passes 0. It gets 0 if there is room, and may then wait for one
        message without keeping that room from the other queues.
        """
        with self._lock:
            self._line[buffer] = None
            first = self._next_in_line()
            if (
                first
                and first is not buffer
                and self._clock() - self._first_seen_at > _AWAY_SECONDS
            ):
                self._leave_line(first)
            if self._next_in_line() is not buffer:
                self.prefetch.measure(buffer)
                return None
            self._first_seen_at = self._clock()
            allowed = min(self._allowance(), self.isolation.allowance(self.load) - self._booked)
            if not (room := self.prefetch.room(buffer, self.load + self._booked, allowed)):
                return None
            room = int(min(room, most))
            self._booked += room
            self._leave_line(buffer)
            return room

    def admit(self, buffer: Buffer, booked: int, reserved: Sequence[Delivery]) -> int:
        """How many of `reserved`, from the first, may run. The pump then adds them to `buffer`."""
        with self._lock:
            self._booked -= booked
            allowed = int(min(len(reserved), max(self._allowance(), 0)))
            count = self.isolation.admit(reserved[:allowed], self.load)
            for gate in self._gates:
                gate.admitted(count)
            self.prefetch.note_admission(buffer, self.load)
            self._add_load(buffer, count)
            if count < booked:
                self._wake_next()
        return count

    def finished(self, buffer: Buffer, finished: Sequence[Settlement]) -> None:
        with self._lock:
            release = Action.RELEASE
            unseen = sum([not each.error for each in finished if each.action is release])
            self._quota.left += unseen
            self.deliveries += len(finished) - unseen
            self.isolation.forget(lambda: [each.delivery for each in finished])
            self._add_load(buffer, -len(finished))

    def refund(self, buffer: Buffer, taken_back: Sequence[Delivery]) -> None:
        with self._lock:
            self._quota.left += len(taken_back)
            self.isolation.forget(lambda: taken_back)
            self.prefetch.measure(buffer)
            self._add_load(buffer, -len(taken_back))

    def give_up(self, suspect: Delivery) -> None:
        with self._lock:
            if self.isolation.waiting is suspect:
                self.isolation.waiting = None

    def step_aside(self, buffer: Buffer) -> None:
        """For a pump that cannot reserve, so that it holds up no other."""
        with self._lock:
            self.prefetch.measure(buffer)
            if buffer in self._line:
                self._leave_line(buffer)

    def is_next(self, buffer: Buffer) -> bool:
        with self._lock:
            return self._next_in_line() is buffer

    def is_spent(self) -> bool:
        with self._lock:
            return not self._quota.left and not self.load

    def _allowance(self) -> float:
        load = self.load - self.prefetch.uncounted()
        return min([gate.allowance(load) for gate in self._gates]) - self._booked

    def _add_load(self, buffer: Buffer, count: int) -> None:
        buffer.load += count
        self.load += count
        if count < 0 and self._next_in_line() is not buffer:
            self._wake_next()

    def _leave_line(self, buffer: Buffer) -> None:
        if self._next_in_line() is buffer:
            self._first_seen_at = self._clock()
        del self._line[buffer]
        self._wake_next()

    def _wake_next(self) -> None:
        if buffer := self._next_in_line():
            buffer.wake()

    def _next_in_line(self) -> Buffer | None:
        return next(iter(self._line), None)
