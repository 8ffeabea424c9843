"""Where crashes are counted for a broker that has no room for the count."""

import hashlib
import logging
from collections.abc import Callable, Sequence

from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.exceptions import BabelQueueError
from babelqueue.state.base import Delete, Key, Put, StateStore
from babelqueue.transports.consumer import CrashCounter
from babelqueue.transports.session import Session
from babelqueue.worker.isolation import ISOLATED_LAPSES

log = logging.getLogger("babelqueue.worker")

_KEPT_SECONDS = 14 * 24 * 3600
"""As long as SQS keeps a message."""

StoreGetter = Callable[[], StateStore | None]
"""A function, so that a worker which never meets a suspect never opens its store."""


def crash_counter(session: Session, shared_store: StoreGetter) -> CrashCounter:
    if session.consumer and session.consumer.crash_counter:
        return session.consumer.crash_counter
    if store := shared_store():
        return _StoredCounts(store, "crashes", session.queue)
    if session.transport.traits.counts_receives:
        from babelqueue.state.registry import local_store

        return _StoredCounts(local_store(), "crashes", session.queue)
    return _LapsesAsCrashes()


class _StoredCounts(CrashCounter):
    """A number for each message, by the digest of its body."""

    def __init__(self, store: StateStore, collection: str, queue: str) -> None:
        self._store = store
        self._collection = collection
        self._prefix = queue.encode() + b"\0"

    def read(self, delivery: Delivery) -> int:
        return self.read_all([delivery])[0]

    def write(self, delivery: Delivery, count: int) -> None:
        self.write_all({delivery: count})

    def read_all(self, deliveries: Sequence[Delivery]) -> list[int]:
        records = self._store.get([self._key(delivery) for delivery in deliveries])
        return [int(record.value) if record else 0 for record in records]

    def write_all(self, counts: dict[Delivery, int]) -> None:
        keyed = [(self._key(delivery), count) for delivery, count in counts.items()]
        self._store.commit(
            [[Put(key, b"%d" % n, _KEPT_SECONDS) if n else Delete(key)] for key, n in keyed]
        )

    def _key(self, delivery: Delivery) -> Key:
        return Key(self._collection, hashlib.sha256(self._prefix + delivery.body).hexdigest()[:32])


class _LapsesAsCrashes(CrashCounter):
    """With nowhere to write, each lease expiry of a message that runs alone must be its doing."""

    def read(self, delivery: Delivery) -> int:
        return max(delivery.lapses - ISOLATED_LAPSES, 0)

    def write(self, delivery: Delivery, count: int) -> None:
        pass


class ReceiveCounts:
    """Tells retries from lease expiries, on a broker that has one count for both.

    A state store remembers how many receives of a message ended in a retry or a release. Without
    one, only receives beyond the message's attempts are taken for expiries.
    """

    def __init__(
        self, queue: str, store: StateStore | None, max_attempts: Callable[[Delivery], int | None]
    ) -> None:
        self._queue = queue
        self._explained = store and _StoredCounts(store, "receives", queue)
        self._max_attempts = max_attempts

    @classmethod
    def of(
        cls, session: Session, store: StoreGetter, max_attempts: Callable[[Delivery], int | None]
    ) -> "ReceiveCounts | None":
        counts_receives = session.transport.traits.counts_receives
        return cls(session.queue, store(), max_attempts) if counts_receives else None

    def correct(self, reserved: Sequence[Delivery]) -> None:
        """Lower `lapses` by the receives that are explained."""
        if not (repeated := [each for each in reserved if each.lapses]):
            return
        stored = None
        try:
            stored = self._explained.read_all(repeated) if self._explained else None
        except BabelQueueError as error:
            self._warn(error)
        for at, delivery in enumerate(repeated):
            if stored:
                explained = stored[at]
            elif attempts := self._max_attempts(delivery):
                explained = attempts - 1
            else:  # No handler of ours will see it.
                explained = delivery.min_attempts
            delivery.lapses = max(min(delivery.lapses, delivery.min_attempts - explained), 0)

    def explain(self, settlements: Sequence[Settlement]) -> None:
        """Call this before they are settled, so that the next holder finds what it writes."""
        if not self._explained:
            return
        counts = {}
        for each in settlements:
            receives = each.delivery.min_attempts + 1
            if each.action is Action.RETRY:
                counts[each.delivery] = receives
            elif each.action in (Action.RELEASE, Action.LEAVE):
                counts[each.delivery] = receives - each.delivery.lapses
            elif each.delivery.min_attempts:
                counts[each.delivery] = 0
        try:
            if counts:
                self._explained.write_all(counts)
        except BabelQueueError as error:
            self._warn(error)

    def _warn(self, error: BabelQueueError) -> None:
        log.warning("retries on %r may be taken for crashes, and run alone: %s", self._queue, error)
