"""Claims the messages of quick handlers in batches, on a state thread.

A message that asks for its claim also gets those of the messages that the worker has prefetched.
Each record leaves the process as soon as its handler returns. Where it is sent without waiting,
this thread confirms it before the message is acknowledged. Slower handlers gain little from this,
so they have round trips of their own.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from babelqueue.core.batching import pop_all
from babelqueue.core.context import Call, Scope
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.core.steps import Steps
from babelqueue.envelope.extensions import extensions_of
from babelqueue.envelope.reading import Envelope, read
from babelqueue.exceptions import BabelQueueError
from babelqueue.idempotency.shared import Claim, SharedStore
from babelqueue.idempotency.store import log_unrecorded, new_holder
from babelqueue.state.thread import StateThread

QUICK = 0.00025
"""Seconds. About two round trips to a store on the same machine."""
MOST_AHEAD = 100
"""The most messages claimed ahead. After a crash, each of them waits for its claim to expire."""
START_WITHIN = 0.25
"""Seconds for which a claim waits for its message, and keeps other workers from running it."""
_TICK = 0.01
_LARGEST_AHEAD = 2**18

KeyAhead = Callable[[Delivery, Envelope], str | None]
"""The key that a prefetched message is likely to have."""


class Batcher:
    """For one store, on one queue, during one run of a worker."""

    def __init__(self, store: SharedStore, scope: Scope) -> None:
        self._store = store
        self._scope = scope
        self._thread = StateThread(self._turn, lambda: False)
        self._start_within = min(START_WITHIN, store.lease / 4)
        self._durations: dict[str, float] = {}
        """For each URN, a moving average of its handler's seconds."""
        self._keys_ahead: dict[str, KeyAhead] = {}
        """For the URNs whose handlers are quick."""
        self._lock = threading.Lock()
        self._ahead: dict[Delivery, Claim] = {}
        self._asking: deque[tuple[Claim, Delivery]] = deque()
        self._unwritten: dict[Claim, Delivery] = {}
        """The claims that have ended, until the store has been told."""

    @classmethod
    def of(cls, store: SharedStore, scope: Scope) -> "Batcher":
        found = scope.settling.get(store) or scope.settling.setdefault(store, cls(store, scope))
        assert isinstance(found, cls)
        return found

    def note_duration(self, urn: str, key_ahead: KeyAhead, seconds: float) -> None:
        """About a dozen quick runs start the batching, and three slow ones end it."""
        slow = 4 * QUICK
        average = self._durations.get(urn, slow)
        self._durations[urn] = average = average + (min(seconds, slow) - average) * 0.1
        if average < QUICK:
            self._keys_ahead[urn] = key_ahead
        else:
            self._keys_ahead.pop(urn, None)

    def take(self, delivery: Delivery, key: str) -> Claim | None:
        """The claim that was made ahead for it, if that can be used at once."""
        claim = self._ahead.get(delivery)
        if claim and claim.key == key and _is_usable(claim):
            return self._ahead.pop(delivery, None)
        return None

    def claim(self, call: Call, key: str) -> Steps:
        """A claim that is won or has found a record; None if the caller must ask the store."""
        delivery = call.delivery
        ahead = self._ahead.pop(delivery, None)
        if ahead and (yield from self._await(ahead, delivery, key)):
            return ahead
        is_quick = call.envelope.job in self._keys_ahead
        if is_quick and not self._thread.outage() and self._upcoming(delivery):
            claim = Claim(key)
            self._asking.append((claim, delivery))
            if (yield from self._await(claim, delivery, key)):
                return claim
        if self._unwritten:
            yield from self.flush()  # Otherwise an ended claim could still block the caller's key.
        return None

    def end(self, claim: Claim, delivery: Delivery, record: bytes | None) -> None:
        """Replace the claim with the record, or free it, before the delivery is settled."""
        claim.outcome, claim.has_ended = record, True
        self._unwritten[claim] = delivery

    def flush(self) -> Steps:
        """Waits for a turn of the state thread, unless the store has fallen silent."""
        turn = self._thread.wake()
        if not self._thread.outage():
            yield turn.as_step()

    def __call__(self, settlements: Sequence[Settlement]) -> Sequence[Settlement]:
        """As `Middleware.settling`."""
        with self._lock:
            for each in settlements if self._ahead else ():
                if claim := self._ahead.pop(each.delivery, None):
                    self._free(claim, each.delivery)
        if not self._unwritten:
            return ()
        turn = self._thread.wake()
        if not self._thread.outage():
            turn.wait()
        unwritten = set(self._unwritten.copy().values())
        return [s for s in settlements if s.delivery in unwritten and s.action is Action.ACK]

    def _await(self, claim: Claim, delivery: Delivery, key: str) -> Steps:
        """Whether the claim can be used. If not, or if the wait is cancelled, it is freed."""
        is_usable = False
        try:
            if not claim.start_by:
                yield from self.flush()
            is_usable = claim.key == key and _is_usable(claim)
        finally:
            if not is_usable:
                self._free(claim, delivery)
        return is_usable

    def _free(self, claim: Claim, delivery: Delivery) -> None:
        if not claim.start_by or claim.written:
            self.end(claim, delivery, None)

    def _upcoming(self, delivery: Delivery) -> Sequence[Delivery]:
        return self._scope.upcoming(delivery)[:MOST_AHEAD] if self._scope.upcoming else ()

    def _turn(self, has_failed: bool) -> float:
        """Claims that have ended go first, since a duplicate may be asking for the same key."""
        asking = pop_all(self._asking)
        self._end_unused()
        if ended := list(self._unwritten.copy()):
            try:
                self._store.end_all(ended)
            except BabelQueueError as error:
                log_unrecorded(error)
            for claim in ended:
                del self._unwritten[claim]
        if claims := [claim for claim, _ in asking if not claim.has_ended]:
            self._claim(claims + self._look_ahead(asking[-1][1]))
        return _TICK if self._ahead or self._unwritten else math.inf

    def _end_unused(self) -> None:
        now = time.monotonic()
        for delivery, claim in self._ahead.copy().items():
            if claim.start_by < now and self._ahead.pop(delivery, None) is not None:
                self._free(claim, delivery)

    def _look_ahead(self, asking: Delivery) -> list[Claim]:
        """A message that gets no key keeps its empty claim, so that it is not read again."""
        # Under the lock, so that a delivery which the pump takes back has its claim freed.
        with self._lock:
            upcoming = self._upcoming(asking)
            ahead = {each: Claim("") for each in upcoming if each not in self._ahead}
            self._ahead.update(ahead)
        for delivery, claim in ahead.items():
            claim.key = self._key_of(delivery) or ""
        return list(ahead.values())

    def _key_of(self, delivery: Delivery) -> str | None:
        if len(delivery.body) > _LARGEST_AHEAD:
            return None
        envelope = delivery.envelope or read(delivery.body)
        if not isinstance(envelope, Envelope) or not (key_of := self._keys_ahead.get(envelope.job)):
            return None
        # The other extensions make it a job of the state store, which is never batched here.
        if "ext" in envelope.meta and extensions_of(envelope.meta).keys() - {"expires_at"}:
            return None
        try:
            return key_of(delivery, envelope)
        except BaseException:  # It is raised again when the message's turn comes.
            return None

    def _claim(self, claims: list[Claim]) -> None:
        stem = new_holder()
        for number, claim in enumerate(claims):
            claim.holder = f"{stem}{number:x}"
        start_by = time.monotonic() + self._start_within
        with suppress(BabelQueueError):  # Each message then asks for itself, and reports it.
            self._store.claim_all([claim for claim in claims if claim.key])
        for claim in claims:
            claim.start_by = start_by


def _is_usable(claim: Claim) -> bool:
    return time.monotonic() < claim.start_by and bool(claim.written or claim.finished)
