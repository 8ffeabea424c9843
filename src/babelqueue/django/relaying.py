"""Inside a worker, relays the rows that no commit sent."""

import logging
import math
import time
from contextlib import AbstractContextManager

import django
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from babelqueue.app import BabelQueue
from babelqueue.core.middleware import CatchUp
from babelqueue.django.databases import drop_dead_connections, drop_expired_connections
from babelqueue.django.outbox.store import DjangoOutboxStore, MissingTableError
from babelqueue.django.pending import LEASE, PendingStore
from babelqueue.outbox import OutboxRelay
from babelqueue.outbox.in_worker import RelayThread, running_relays
from babelqueue.outbox.sending import describe

log = logging.getLogger("babelqueue.django")

POLL_INTERVAL = 1.0
RETRY_INTERVAL = 0.2
"""The poll interval while rows that failed are waiting, as for room in a full queue."""
MISSING_TABLE_INTERVAL = 10.0
CATCH_UP_TIMEOUT = LEASE + 1

_CATCH_UP_INTERVAL = 0.05


def relaying(app: BabelQueue) -> AbstractContextManager[CatchUp]:
    if not apps.ready and not apps.loading and PendingStore.app in settings.INSTALLED_APPS:
        django.setup()  # The worker was started without `manage.py`.
    threads = [_DatabaseRelay(app, stores) for alias in connections if (stores := _stores(alias))]
    return running_relays(threads, CATCH_UP_TIMEOUT)


def _stores(alias: str) -> list[DjangoOutboxStore]:
    database = connections.settings[alias]
    if not apps.ready or database["ENGINE"] == "django.db.backends.dummy":
        return []
    # Another thread can see neither a private database nor the rows of a TestCase.
    if database["NAME"] == ":memory:" or connections[alias].in_atomic_block:
        return []
    stores = DjangoOutboxStore(alias), PendingStore(alias)
    return [store for store in stores if apps.is_installed(store.app) and store.belongs_here()]


class _DatabaseRelay(RelayThread):
    """One for each database, so that one which is down holds up no other."""

    def __init__(self, app: BabelQueue, stores: list[DjangoOutboxStore]) -> None:
        super().__init__()
        self._alias = stores[0].alias
        self._relays = {store: OutboxRelay(app, store) for store in stores}
        self._began = time.time()
        self._failed_at = -math.inf
        self._errors: dict[DjangoOutboxStore, str] = {}
        self._not_before = dict.fromkeys(stores, 0.0)

    def run(self) -> None:
        # This thread's own connection must commit, whatever the project's other code prefers.
        connection = connections[self._alias]
        connection.settings_dict = connection.settings_dict | {"AUTOCOMMIT": True}
        try:
            while not self.stopping.is_set():
                due = [store for store, at in self._not_before.items() if at <= time.monotonic()]
                drop_dead_connections()
                rest = min(map(self._turn, due), default=POLL_INTERVAL)
                if rest > _CATCH_UP_INTERVAL:
                    self.caught_up.set()
                if rest == POLL_INTERVAL:
                    drop_expired_connections()
                self.stopping.wait(rest)
        finally:
            self.caught_up.set()
            connections.close_all()

    def _turn(self, store: DjangoOutboxStore) -> float:
        """Relay one batch, and return the seconds to wait."""
        try:
            done = self._relays[store].run_once()
            self._errors.pop(store, None)
            if done.unsent:
                self._failed_at = time.monotonic()
            if done.published:
                return 0
            if done.unsent:  # Rows for other queues may be behind these.
                return _CATCH_UP_INTERVAL if done.has_more else RETRY_INTERVAL
            is_starting = not self.caught_up.is_set()
            if is_starting and isinstance(store, PendingStore) and store.has_rows_from(self._began):
                return _CATCH_UP_INTERVAL
            if time.monotonic() - self._failed_at < LEASE:
                return RETRY_INTERVAL
        except MissingTableError as error:
            self._not_before[store] = time.monotonic() + MISSING_TABLE_INTERVAL
            # Other databases need the table only to publish, and a publish reports its absence.
            if store.alias == DEFAULT_DB_ALIAS:
                self._report(store, error)
        except Exception as error:
            self._report(store, error)
        return POLL_INTERVAL

    def _report(self, store: DjangoOutboxStore, error: Exception) -> None:
        if (text := describe(error)) != self._errors.get(store):
            log.error("cannot relay from the database %r, and will retry: %s", store.alias, text)
        self._errors[store] = text
