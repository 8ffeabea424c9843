"""Where crashes are counted for a broker that has no room for the count."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence

from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.exceptions import BabelQueueError
from babelqueue.state.base import Delete, Key, Put, StateStore
from babelqueue.transports.consumer import CrashCounter
from babelqueue.transports.session import Session
from babelqueue.worker.isolation import ISOLATED_LAPSES
from babelqueue.worker.settings import Settings

log = logging.getLogger("babelqueue.worker")

_KEPT_SECONDS = 14 * 24 * 3600
"""As long as SQS keeps a message."""
_DEFAULT_ATTEMPTS = Settings().max_attempts
_MAX_EXCUSED_RECEIVES = 40
"""So that workers which each live for one failure still give up on a message."""
_REMEMBERED_MESSAGES = 50_000

_failures_seen: OrderedDict[str, int] = OrderedDict()
"""Without a store: how often each message has failed in this process, by its digest."""

Counts = tuple[int, ...]
StoreGetter = Callable[[], StateStore | None]
"""A function, so that a worker which never meets a suspect never opens its store."""


def crash_counter(session: Session, shared_store: StoreGetter) -> CrashCounter:
    if session.consumer and session.consumer.crash_counter:
        return session.consumer.crash_counter
    if store := shared_store():
        return _StoredCrashes(store, session.queue)
    if session.transport.traits.counts_receives:
        from babelqueue.state.registry import local_store

        return _StoredCrashes(local_store(), session.queue)
    return _LapsesAsCrashes()


class _StoredCounts:
    """A few numbers for each message, by the digest of its body."""

    def __init__(self, store: StateStore, collection: str, queue: str) -> None:
        self._store = store
        self._collection = collection
        self._queue = queue

    def read(self, deliveries: Sequence[Delivery]) -> list[Counts]:
        records = self._store.get([self._key(delivery) for delivery in deliveries])
        return [tuple(map(int, record.value.split())) if record else () for record in records]

    def write(self, counts: dict[Delivery, Counts]) -> None:
        keyed = [(self._key(each), " ".join(map(str, its))) for each, its in counts.items()]
        self._store.commit(
            [
                [Put(key, text.encode(), _KEPT_SECONDS) if text else Delete(key)]
                for key, text in keyed
            ]
        )

    def _key(self, delivery: Delivery) -> Key:
        return Key(self._collection, _digest(self._queue, delivery))


def _digest(queue: str, delivery: Delivery) -> str:
    import hashlib  # Loading OpenSSL takes milliseconds, and few programs get here.

    return hashlib.sha256(queue.encode() + b"\0" + delivery.body).hexdigest()[:32]


class _StoredCrashes(CrashCounter):
    def __init__(self, store: StateStore, queue: str) -> None:
        self._counts = _StoredCounts(store, "crashes", queue)

    def read(self, delivery: Delivery) -> int:
        return sum(self._counts.read([delivery])[0])

    def write(self, delivery: Delivery, count: int) -> None:
        self._counts.write({delivery: (count,) if count else ()})


class _LapsesAsCrashes(CrashCounter):
    """With nowhere to write, each lease expiry of a message that runs alone must be its doing."""

    def read(self, delivery: Delivery) -> int:
        return max(delivery.lapses - ISOLATED_LAPSES, 0)

    def write(self, delivery: Delivery, count: int) -> None:
        pass


class ReceiveCounts:
    """Tells retries, releases and lease expiries apart, on a broker that has one count for all.

    A state store remembers how many receives of a message ended in a retry or a release, and how
    many in a retry. Only the latter are then attempts.

    Without a store each receive is an attempt, and only those beyond the message's `max_attempts`
    are taken for expiries. But the receives may all have been releases and other messages' crashes.
    So at what looks like the last attempt, a worker keeps the message and goes by the failures that
    it has seen itself. A `max_attempts` below the default is taken as a strict limit on runs.
    """

    def __init__(
        self, queue: str, store: StateStore | None, max_attempts: Callable[[Delivery], int | None]
    ) -> None:
        self._queue = queue
        self._stored = store and _StoredCounts(store, "receives", queue)
        self._max_attempts = max_attempts

    @classmethod
    def of(
        cls, session: Session, store: StoreGetter, max_attempts: Callable[[Delivery], int | None]
    ) -> "ReceiveCounts | None":
        counts_receives = session.transport.traits.counts_receives
        return cls(session.queue, store(), max_attempts) if counts_receives else None

    def correct(self, reserved: Sequence[Delivery]) -> None:
        """Lower `lapses` and `min_attempts` by the receives that are explained."""
        repeated = [d for d in reserved if d.min_attempts or d.lapses or d.stays_for_retries]
        if not repeated:
            return
        stored = None
        try:
            stored = self._stored.read(repeated) if self._stored else None
        except BabelQueueError as error:
            self._warn(error)
        for at, delivery in enumerate(repeated):
            if stored:
                explained, retries = stored[at] or (0, 0)
                unexplained = delivery.receives - explained
                delivery.min_attempts = min(delivery.min_attempts, retries)
            else:
                unexplained = self._estimate(delivery)
            delivery.lapses = max(min(delivery.lapses, unexplained), 0)

    def explain(self, settlements: Sequence[Settlement]) -> None:
        """Call this before they are settled, so that the next holder finds what it writes."""
        if not self._stored:
            self._remember(settlements)
            return
        counts: dict[Delivery, Counts] = {}
        for each in settlements:
            delivery = each.delivery
            if each.action is Action.RETRY:
                counts[delivery] = delivery.receives + 1, delivery.min_attempts + 1
            elif each.action in (Action.RELEASE, Action.LEAVE):
                counts[delivery] = delivery.receives + 1 - delivery.lapses, delivery.min_attempts
            elif delivery.receives:
                counts[delivery] = ()
        try:
            if counts:
                self._stored.write(counts)
        except BabelQueueError as error:
            self._warn(error)

    def _estimate(self, delivery: Delivery) -> int:
        """With no stored counts: set its attempts, and return how many receives may be expiries."""
        receives, is_staying = delivery.min_attempts, delivery.stays_for_retries
        if not (is_staying or delivery.lapses or receives >= _DEFAULT_ATTEMPTS - 1):
            return 0
        if not (attempts := self._max_attempts(delivery)):  # No handler of ours will see it.
            return 0
        beyond_retries = receives - (attempts - 1)
        if self._stored or attempts < _DEFAULT_ATTEMPTS or (beyond_retries < 0 and not is_staying):
            return beyond_retries
        seen = _failures_seen.get(_digest(self._queue, delivery), 0)
        delivery.min_attempts = max(seen, receives - (0 if is_staying else _MAX_EXCUSED_RECEIVES))
        delivery.stays_for_retries = True
        return 0 if seen else beyond_retries  # It ran here before without killing the worker.

    def _remember(self, settlements: Sequence[Settlement]) -> None:
        for each in settlements:
            delivery = each.delivery
            if each.action is Action.RETRY:
                digest = _digest(self._queue, delivery)
                seen = _failures_seen.pop(digest, 0)
                if delivery.stays_for_retries:
                    seen = delivery.min_attempts
                _failures_seen[digest] = seen + 1
            elif delivery.receives and each.action in (Action.ACK, Action.DEAD_LETTER):
                _failures_seen.pop(_digest(self._queue, delivery), None)
        while len(_failures_seen) > _REMEMBERED_MESSAGES:
            _failures_seen.popitem(last=False)

    def _warn(self, error: BabelQueueError) -> None:
        log.warning(
            "attempts on %r may be miscounted, and retries taken for crashes: %s",
            self._queue,
            error,
        )
