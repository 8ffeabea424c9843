"""How a relay reads a store: under leases from a `LeasingStore`, or else without them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from babelqueue.core.threads import long_calls
from babelqueue.envelope.ids import new_id
from babelqueue.exceptions import TransportError
from babelqueue.outbox.sending import Unsent, log
from babelqueue.outbox.store import LeasingStore, OutboxRecord, OutboxStore

T = TypeVar("T")

MOST_EXTRA_ROWS = 10_000

Send = Callable[[list[OutboxRecord]], list[Unsent]]

_locks: WeakValueDictionary[int, threading.Lock] = WeakValueDictionary()


def lock_of(store: OutboxStore) -> threading.Lock:
    """Relays in one process take turns at a store object."""
    return _locks.setdefault(id(store), threading.Lock())


def while_renewing(
    store: LeasingStore, holder: str, ids: Sequence[str], send: Callable[[], T]
) -> T:
    # The connection belongs to this thread, so it is the send that moves to another.
    context = copy_context()
    sending = long_calls.submit(lambda: context.run(send))
    while not wait([sending], store.lease / 3).done:
        try:
            store.renew(holder, ids)
        except TransportError as error:
            log.warning("could not renew the leases of outbox rows: %s", error)
    return sending.result()


class PlainSource:
    """A store without leases. It returns failed rows again, so more are fetched to pass them."""

    def __init__(self, store: OutboxStore) -> None:
        self._store = store
        self._failures = 0

    def take(self, batch_size: int) -> tuple[list[OutboxRecord], bool]:
        """The rows, and whether more may be behind them."""
        limit = batch_size + min(2 * self._failures, MOST_EXTRA_ROWS)
        self._failures = 0
        records = list(self._store.fetch_unpublished(limit))
        return records, len(records) >= limit

    def hold(self, records: list[OutboxRecord], send: Send) -> list[Unsent]:
        return send(records)

    def give_back(self, unsent: Unsent, delay: float) -> None:
        self._failures += len(unsent.records)
        for record in unsent.records:
            self._store.mark_failed(record.id, unsent.error)


class LeasingSource:
    def __init__(self, store: LeasingStore) -> None:
        self._store = store
        self._holder = ""

    def take(self, batch_size: int) -> tuple[list[OutboxRecord], bool]:
        self._holder = new_id()
        records = self._store.reserve(self._holder, batch_size)
        return records, len(records) >= batch_size

    def hold(self, records: list[OutboxRecord], send: Send) -> list[Unsent]:
        ids = [record.id for record in records]
        return while_renewing(self._store, self._holder, ids, partial(send, records))

    def give_back(self, unsent: Unsent, delay: float) -> None:
        ids = [record.id for record in unsent.records]
        self._store.release(self._holder, ids, unsent.error, delay)
