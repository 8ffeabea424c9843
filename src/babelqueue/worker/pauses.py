"""Paused queues. The state store lists them, and each worker reads that list every second."""

import logging
import threading
from collections.abc import Callable

from babelqueue.exceptions import BabelQueueError
from babelqueue.state.base import MAX_TTL, Delete, Key, Put, StateStore, StoreRefusedError
from babelqueue.worker.crash_counts import StoreGetter

log = logging.getLogger("babelqueue.worker")

READ_EVERY = 1.0
FIRST_READ_TIMEOUT = 2.0
"""A worker whose store stays silent this long takes its queues for not paused."""
_RETRY_REFUSED_AFTER = 60.0
_COLLECTION, _PARTITION = "paused", "queues"


def set_paused(store: StateStore, queue: str, is_paused: bool) -> None:
    key = Key(_COLLECTION, queue, _PARTITION)
    store.commit([[Put(key, b"", MAX_TTL) if is_paused else Delete(key)]])


def paused_queues(store: StateStore) -> frozenset[str]:
    return frozenset(name for name, _ in store.scan_all(_COLLECTION, _PARTITION))


class Pauses:
    """One worker's view. While the store is away, the last list that it gave holds."""

    def __init__(
        self, store: StoreGetter, wake_pumps: Callable[[], None], clock: Callable[[], float]
    ) -> None:
        self.queues: frozenset[str] = frozenset()
        self._store = store()
        self._wake_pumps = wake_pumps
        self._clock = clock
        self._unknown_until = clock() + FIRST_READ_TIMEOUT if self._store else 0.0
        self._has_read = self._has_warned = False
        self._wait = READ_EVERY
        self._closed = threading.Event()

    def is_unknown(self) -> bool:
        return bool(self._unknown_until) and self._clock() < self._unknown_until

    def read_until_closed(self) -> None:
        while self._store:
            self._read(self._store)
            if self._closed.wait(self._wait):
                return

    def close(self) -> None:
        self._closed.set()

    def read_if_never_read(self) -> None:
        """For a pump whose broker was away, since the store may have been away with it."""
        if self._store and not self._has_read:
            self._read(self._store)

    def _read(self, store: StateStore) -> None:
        before, self._wait = (self.queues, self._unknown_until), READ_EVERY
        try:
            self.queues, self._has_read, self._has_warned = paused_queues(store), True, False
        except StoreRefusedError:
            self._wait = _RETRY_REFUSED_AFTER  # The heartbeat logs this, once.
        except BabelQueueError as error:
            if not (self._has_warned or self._closed.is_set()):
                log.warning("cannot tell whether a queue has been paused or resumed: %s", error)
            self._has_warned = True
        self._unknown_until = 0.0
        if before != (self.queues, self._unknown_until):
            self._wake_pumps()
