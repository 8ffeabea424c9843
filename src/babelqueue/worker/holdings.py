"""One consumer, and everything reserved through it that is not yet settled."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

from babelqueue.exceptions import BabelQueueError, LeaseLostError
from babelqueue.transports.base import Consumer, Transport
from babelqueue.transports.messages import Action, Delivery, Failure, Settlement

log = logging.getLogger("babelqueue.worker")

MAX_REFUSED = 1_000
MAX_REFUSED_BYTES = 16 * 2**20


class Patience:
    """Waits that double while something keeps failing."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self.failures = 0

    def next_wait(self) -> float:
        self.failures += 1
        return min(0.025 * 2.0 ** min(self.failures, 20), self._longest)


class _FairLock:
    """With a plain lock, a thread that polls the broker would take it back before any waiter."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()


class Holdings:
    """Thread-safe."""

    def __init__(
        self, transport: Transport, queue: str, is_stopping: Callable[[], bool] = lambda: False
    ) -> None:
        self.queue = queue
        self._is_stopping = is_stopping
        self.unsettled: list[Settlement] = []
        self.transport = transport
        self._lock = _FairLock()
        self._consumer: Consumer | None = None
        self._held: dict[Delivery, int] = {}
        """Each with its place in the order of reserving."""
        self._places = itertools.count()
        self.renew_every = transport.traits.renew_every or float("inf")
        self._renew_at = 0.0
        self._refused: list[Settlement] = []
        self._retry_refused_at = 0.0
        self._patience = Patience(2.0)
        self.refusal: BabelQueueError | None = None
        """Why a settlement is being refused, if one is."""
        self.refused_since = 0.0

    def bytes(self) -> int:
        refused = {settlement.delivery for settlement in self._refused}
        return sum([len(delivery.body) for delivery in self._held.keys() - refused])

    def is_clogged(self) -> bool:
        """Whether so many settlements are being refused that taking more would only use memory."""
        size = sum(len(settlement.delivery.body) for settlement in self._refused)
        return len(self._refused) >= MAX_REFUSED or size >= MAX_REFUSED_BYTES

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        with self._lock:
            if not self._consumer:
                self._consumer = self.transport.open(self.queue)
                self._consumer.is_stopping = self._is_stopping
            if self._held:
                wait = min(wait, self.renew_every)
            reserved = self._consumer.reserve(limit, wait)
            if not self._held:
                self._renew_at = time.monotonic() + self.renew_every
            self._held.update(zip(reserved, self._places, strict=False))
            return reserved

    def release(self, deliveries: Iterable[Delivery]) -> None:
        self.add([Settlement(Action.RELEASE, delivery) for delivery in deliveries])

    def add(self, settlements: list[Settlement]) -> None:
        """For the next `settle`, which tries until the broker takes them."""
        with self._lock:
            self.unsettled += settlements

    def settle_now(self, settlement: Settlement) -> None:
        """Try once, and raise unless the broker confirms it."""
        with self._lock:
            if not self._consumer or settlement.delivery not in self._held:
                raise LeaseLostError(f"the message is no longer leased from {self.queue!r}")
            for failure in self._consumer.settle([settlement]):
                raise failure.error
            del self._held[settlement.delivery]
            self._consumer.flush()

    def settle(self) -> None:
        with self._lock:
            if self._refused and time.monotonic() >= self._retry_refused_at:
                self.unsettled += self._refused
                self._refused = []
            held = self._held
            batch = [settlement for settlement in self.unsettled if settlement.delivery in held]
            if any(settlement.action is Action.RELEASE for settlement in batch):
                batch.sort(key=lambda settlement: held[settlement.delivery])
            failures = self._consumer.settle(batch) if batch and self._consumer else []
            self.unsettled = []
            for settlement in batch:
                held.pop(settlement.delivery, None)
            if failures:
                self._keep_refused(failures)
            if not self._refused:
                self._patience.failures, self.refusal = 0, None

    def renew(self) -> list[Delivery]:
        """Extend the leases if it is time to, and return the deliveries that were lost."""
        with self._lock:
            now = time.monotonic()
            if now < self._renew_at or not self._held or not self._consumer:
                return []
            lost = self._consumer.renew(list(self._held))
            self._renew_at = now + self.renew_every
            for delivery in lost:
                self._held.pop(delivery, None)
            self._report_lost(len(lost))
            return lost

    def release_everything(self) -> None:
        """Settle what has finished, and give back whatever is still held."""
        with self._lock:
            # What is given back goes in one batch, since each batch goes to the queue's front.
            self.unsettled = [
                s for s in self.unsettled if s.action is not Action.RELEASE or s.delay
            ]
        self.settle()
        with self._lock:
            self._refused, held = [], list(self._held)
        self.release(held)
        self.settle()

    def close(self) -> None:
        """Receipts die with their consumer, so everything held is forgotten."""
        with self._lock:
            consumer, self._consumer = self._consumer, None
            self._held, self.unsettled, self._refused, self.refusal = {}, [], [], None
            if consumer:
                consumer.close()

    def _keep_refused(self, failures: list[Failure]) -> None:
        refused = [failure for failure in failures if not isinstance(failure.error, LeaseLostError)]
        self._report_lost(len(failures) - len(refused))
        if refused and not self._refused:
            self.refused_since = self.refused_since if self.refusal else time.monotonic()
            self.refusal = refused[0].error
            self._retry_refused_at = time.monotonic() + self._patience.next_wait()
            for error, count in Counter(str(failure.error) for failure in refused).items():
                log.error("keeping %d unsettled on %r, to try again: %s", count, self.queue, error)
        self._refused += [failure.settlement for failure in refused]
        self._held.update((each.settlement.delivery, next(self._places)) for each in refused)

    def _report_lost(self, count: int) -> None:
        if count:
            log.warning(
                "lost the lease of %d on %r, which may therefore run twice", count, self.queue
            )
