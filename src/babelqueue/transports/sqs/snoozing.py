"""Makes a snoozed message wait without a further receive, which SQS would count as an attempt.

On a standard queue a delayed copy replaces it. A FIFO queue cannot delay a copy and would put it
behind its group, so there the consumer keeps the receipt, and hands the message out again. It
does that for a retry too, if the worker asks.
"""

import heapq
import itertools
import logging
import math
import time
from collections.abc import Mapping

from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.transports.sqs import batches, mapping
from babelqueue.transports.sqs.batches import Errors
from babelqueue.transports.sqs.leases import Leases, Receipt
from babelqueue.transports.sqs.service import RefusedError, Service

log = logging.getLogger("babelqueue.sqs")

MAX_KEPT_BYTES = 32 * 2**20
_RECEIPT_BYTES = 4_000
"""About what a kept message needs beside its body."""
_LONGEST_RUN = 6 * 3600
"""A receipt lasts for 12 hours. A kept message must have this much of that left when it is due."""


def is_snooze(settlement: Settlement) -> bool:
    """A wait that a handler or middleware chose. An unknown URN is left to the redrive policy."""
    return (
        settlement.action is Action.RELEASE
        and settlement.delay > 0
        and settlement.cause is not None
    )


class Copies:
    """Thread-safe."""

    def __init__(self, service: Service, queue: str, leases: Leases) -> None:
        self._service = service
        self._queue = queue
        self._leases = leases
        self._has_warned = False

    def send(self, delays: Mapping[int, tuple[Delivery, float]]) -> tuple[set[int], Errors]:
        """Those that have a copy, and the errors worth another try. The rest cannot have one."""
        if self._service.settings.fifo:
            return set(), {}
        now = time.time()
        entries = {
            at: entry
            for at, (delivery, delay) in delays.items()
            if not delivery.receipt.is_copied
            and (entry := mapping.snoozed_entry(delivery, delivery.receipt.message, delay, now))
        }
        errors = batches.apply(self._service, "send_message_batch", self._queue, entries)
        for at in entries.keys() - errors.keys():
            delays[at][0].receipt.is_copied = True
        for at, error in list(errors.items()):
            if isinstance(error, RefusedError):
                del errors[at]
                if not self._has_warned:
                    log.warning("snoozed messages wait in this worker, not as copies: %s", error)
                self._has_warned = True
        return {at for at, (delivery, _) in delays.items() if delivery.receipt.is_copied}, errors

    def pass_on_early(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Copy again those whose wait is longer than SQS's longest delay, and return the others."""
        now = time.time()
        early = {
            at: (delivery, left)
            for at, delivery in enumerate(deliveries)
            if (left := mapping.snooze_of(delivery.receipt.message).due_at / 1000 - now) > 0
        }
        if not early:
            return deliveries
        copied, _ = self.send(early)
        self._leases.delete({at: early[at][0].receipt for at in copied})
        self._leases.hide(
            {
                at: (each.receipt, min(math.ceil(left), each.receipt.longest_visibility()))
                for at, (each, left) in early.items()
                if at not in copied
            }
        )
        return [delivery for at, delivery in enumerate(deliveries) if at not in early]


class Kept:
    """Each is hidden for its delay and one lease more, so it comes back if this process dies."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._heap: list[tuple[float, int, Delivery]] = []
        self._places = itertools.count()
        self._size = 0

    def keep(self, delays: Mapping[int, tuple[Delivery, float]]) -> tuple[set[int], Errors]:
        """Those that it kept, and the errors. The rest wait too long, or found no room."""
        now, size = time.monotonic(), self._size
        terms: dict[int, tuple[Receipt, int]] = {}
        for at, (delivery, delay) in delays.items():
            term = math.ceil(delay) + self._leases.seconds
            size += _size_of(delivery)
            left_to_run = delivery.receipt.longest_visibility() - term
            if size <= MAX_KEPT_BYTES and left_to_run >= _LONGEST_RUN:
                terms[at] = delivery.receipt, term
        errors = self._leases.hide(terms)
        for at in (kept := terms.keys() - errors.keys()):
            (old, delay), (receipt, term) = delays[at], terms[at]
            again = old.again()
            again.receipt = Receipt(receipt.message, receipt.received_at, now + term)
            heapq.heappush(self._heap, (now + delay, next(self._places), again))
            self._size += _size_of(again)
        return kept, errors

    def seconds_until_due(self) -> float:
        return max(self._heap[0][0] - time.monotonic(), 0) if self._heap else math.inf

    def overdue(self) -> list[Delivery]:
        now = time.monotonic()
        return [delivery for due_at, _, delivery in self._heap if due_at <= now]

    def take_due(self, limit: int) -> list[Delivery]:
        due: list[Delivery] = []
        while len(due) < limit and not self.seconds_until_due():
            delivery = heapq.heappop(self._heap)[2]
            self._size -= _size_of(delivery)
            if delivery.receipt.is_held():
                due.append(delivery)
        return due

    def give_back(self) -> None:
        """For the rest of their delays. Where this fails, they come back one lease later."""
        now, heap, self._heap, self._size = time.monotonic(), self._heap, [], 0
        self._leases.hide(
            {
                at: (delivery.receipt, max(math.ceil(due_at - now), 0))
                for due_at, at, delivery in heap
                if delivery.receipt.is_held()
            }
        )


def _size_of(delivery: Delivery) -> int:
    return len(delivery.body) + _RECEIPT_BYTES
