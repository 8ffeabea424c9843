"""The one owner of a queue's consumer: what it holds, and what happens when it is lost."""

import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from babelqueue.core.backoff import ErrorBackoff
from babelqueue.core.features import Traits
from babelqueue.core.messages import Action, Delivery, Duplicates, Failure, Outgoing, Settlement
from babelqueue.exceptions import BabelQueueError, ConsumerLostError, LeaseLostError
from babelqueue.transports.consumer import Consumer

log = logging.getLogger("babelqueue.worker")

MAX_REFUSED = 1_000
MAX_REFUSED_BYTES = 16 * 2**20
_SHARED_WAIT = 0.02
"""How long a waiting thread may keep the consumer from one that has a message to settle."""


class Broker(Protocol):
    traits: Traits

    def open(self, queue: str) -> Consumer: ...


class Session:
    """Thread-safe. It opens a consumer when it needs one, and again after a `ConsumerLostError`."""

    def __init__(
        self,
        transport: Broker,
        queue: str,
        is_stopping: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.transport = transport
        self.queue = queue
        self.consumer: Consumer | None = None
        self.renew_every = transport.traits.renew_every or math.inf
        self.held: dict[Delivery, int] = {}
        """What is reserved and not yet settled, each with its place in the order of reserving."""
        self.pending: list[Settlement] = []
        self.not_ready: Callable[[Sequence[Settlement]], Sequence[Settlement]] = lambda batch: ()
        """Picks out the settlements that the broker may not have yet."""
        self.held_back: list[Settlement] = []
        self.refusal: BabelQueueError | None = None
        """Why a settlement is being refused, if one is."""
        self.refused_since = 0.0
        self._is_stopping = is_stopping
        self._clock = clock
        self._places = itertools.count()
        self._next_in_line, self._lock, self._waiting = (threading.Lock() for _ in range(3))
        self._refused: list[Settlement] = []
        self._backoff = ErrorBackoff(2.0)
        self._renew_at = self._retry_refused_at = 0.0
        self._has_lost_leases = False

    def has_too_many_refused(self) -> bool:
        """Whether so many settlements are being refused that taking more would only use memory."""
        size = sum(len(settlement.delivery.body) for settlement in self._refused)
        return len(self._refused) >= MAX_REFUSED or size >= MAX_REFUSED_BYTES

    def holds(self, delivery: Delivery) -> bool:
        return delivery in self.held

    def is_surely_leased(self, delivery: Delivery) -> bool:
        """Right even if this process has just been frozen. It may ask the broker."""
        consumer, is_in_time = self.consumer, self._clock() <= self._renew_at + self.renew_every
        return bool(is_in_time and delivery in self.held and consumer and consumer.is_connected())

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        with self._locked():
            reserved = self._open().reserve(
                limit, min(wait, self.renew_every) if self.held else wait
            )
            if not self.held:
                self._renew_at = self._clock() + self.renew_every
            self.held.update(zip(reserved, self._places, strict=False))
            return reserved

    def has_backlog(self) -> bool:
        with self._locked():
            return self._open().has_backlog()

    def reserve_one(
        self, timeout: float, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Delivery | None:
        """For threads that share the session. Others can settle while this one waits."""
        deadline = self._clock() + timeout
        while True:
            left = max(deadline - self._clock(), 0)
            # One thread waits on the broker at a time, so a settlement is never behind several.
            if self._waiting.acquire(timeout=min(max(left, 0.1), 1)):
                try:
                    for delivery in self.reserve(1, min(left, _SHARED_WAIT if self.held else 0.1)):
                        return delivery
                finally:
                    self._waiting.release()
            if not left or is_cancelled():
                return None

    def has_lasting_receipts(self) -> bool:
        with self._locked():
            return self._open().has_lasting_receipts

    def write_receipt(self, delivery: Delivery) -> str:
        with self._locked():
            return self._open().write_receipt(delivery)

    def adopt_receipt(self, text: str) -> Delivery:
        """Hold the message that another session wrote this receipt for, in order to settle it."""
        with self._locked():
            delivery = self._open().read_receipt(text)
            self.held[delivery] = next(self._places)
            return delivery

    def add(self, settlements: Sequence[Settlement]) -> None:
        """For the next `settle`, which tries until the broker takes them."""
        if waiting := self.not_ready(settlements):
            late = {each.delivery for each in waiting}
            settlements = [each for each in settlements if each.delivery not in late]
        with self._next_in_line, self._lock:
            self.pending += settlements
            self.held_back += waiting

    def settle(self) -> list[Settlement]:
        """Apply what is pending, and return the settlements that the broker took."""
        if self.held_back:
            with self._locked():
                again, self.held_back = self.held_back, []
            self.add(again)
        with self._locked():
            if self._refused and self._clock() >= self._retry_refused_at:
                self.pending += self._refused
                self._refused = []
            held = self.held
            batch = [settlement for settlement in self.pending if settlement.delivery in held]
            if Action.RELEASE in [settlement.action for settlement in batch]:
                batch.sort(key=lambda settlement: held[settlement.delivery])
            failures = self.consumer.settle(batch) if batch and self.consumer else []
            self.pending = []
            if failures:
                failed = {failure.settlement.delivery for failure in failures}
                batch = [settlement for settlement in batch if settlement.delivery not in failed]
                self._keep_refused(failures)
            for settlement in batch:
                held.pop(settlement.delivery, None)
            if not self._refused:
                self._backoff.failures, self.refusal = 0, None
            return batch

    def settle_now(self, settlement: Settlement, flush: bool = True) -> None:
        """Try once, and raise unless the broker takes it."""
        with self._locked():
            consumer = self._holder_of(settlement.delivery)
            for failure in consumer.settle([settlement]):
                raise failure.error
            del self.held[settlement.delivery]
            if flush:
                consumer.flush()

    def ack_and_send(self, delivery: Delivery, messages: Sequence[Outgoing]) -> Duplicates:
        with self._locked():
            duplicates = self._holder_of(delivery).ack_and_send(delivery, messages)
            del self.held[delivery]
            return duplicates

    def renew(self) -> bool:
        """Extend the leases if it is time to.

        False if unstarted deliveries must go back: a lease was lost, or the consumer asks for them.
        """
        with self._locked():
            now = self._clock()
            if now >= self._renew_at and self.held and self.consumer:
                lost = self.consumer.renew(list(self.held))
                self._forget_lost(lost)
                self._renew_at = now + self.renew_every
                self._has_lost_leases |= bool(lost)
            has_lost, self._has_lost_leases = self._has_lost_leases, False
            return not (has_lost or (self.consumer and self.consumer.wants_unstarted_back()))

    def release_everything(self) -> list[Settlement]:
        """Settle what has finished, and give back the rest. Returns as `settle` does."""
        with self._locked():
            # Each batch of releases goes to the queue's front, so to keep their order they are one.
            self.pending = [
                each for each in self.pending if each.action is not Action.RELEASE or each.delay
            ]
        settled = self.settle()
        with self._locked():
            self._refused, self.held_back = [], []
            self.pending = releases(list(self.held))
        return settled + self.settle()

    def close(self) -> None:
        with self._locked():
            self._drop_consumer()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # With only one lock, a thread that polls would take it back before any waiter.
        with self._next_in_line:
            self._lock.acquire()
        try:
            yield
        except ConsumerLostError:
            self._drop_consumer()
            raise
        finally:
            self._lock.release()

    def _holder_of(self, delivery: Delivery) -> Consumer:
        if not self.consumer or delivery not in self.held:
            raise LeaseLostError(f"the message is no longer leased from {self.queue!r}")
        return self.consumer

    def _open(self) -> Consumer:
        if not self.consumer:
            self.consumer = self.transport.open(self.queue)
            self.consumer.is_stopping = self._is_stopping
        return self.consumer

    def _drop_consumer(self) -> None:
        """Receipts die with their consumer, so everything held is forgotten."""
        consumer, self.consumer = self.consumer, None
        self._has_lost_leases |= bool(self.held)
        self.held, self.pending, self._refused, self.refusal = {}, [], [], None
        if consumer:
            consumer.close()

    def _keep_refused(self, failures: list[Failure]) -> None:
        lost = [each for each in failures if isinstance(each.error, LeaseLostError)]
        refused = [each for each in failures if not isinstance(each.error, LeaseLostError)]
        self._forget_lost([failure.settlement.delivery for failure in lost])
        if refused and not self._refused:
            self.refused_since = self.refused_since if self.refusal else self._clock()
            self.refusal = refused[0].error
            self._retry_refused_at = self._clock() + self._backoff.next_wait()
            for error, count in Counter(str(failure.error) for failure in refused).items():
                log.error("keeping %d unsettled on %r, to try again: %s", count, self.queue, error)
        self._refused += [failure.settlement for failure in refused]

    def _forget_lost(self, lost: list[Delivery]) -> None:
        for delivery in lost:
            self.held.pop(delivery, None)
        if lost:
            log.warning(
                "lost the lease of %d on %r, which may therefore run twice", len(lost), self.queue
            )


def releases(deliveries: Iterable[Delivery]) -> list[Settlement]:
    return [Settlement(Action.RELEASE, delivery) for delivery in deliveries]


class RawReceipt:
    """The handle of a message from `Transport.pop`."""

    def __init__(self, session: Session, delivery: Delivery) -> None:
        self.session = session
        self.delivery = delivery

    def __del__(self) -> None:
        # Nobody can acknowledge it now, and its lease will expire, so do not keep its body.
        self.session.held.pop(self.delivery, None)
