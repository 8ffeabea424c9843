"""The relay: publishes a store's rows, and forgets each only once the broker has it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from msgspec import Struct

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.signals import stop_on_signals
from babelqueue.core.validation import check_count, check_duration
from babelqueue.exceptions import ConfigurationError, seconds
from babelqueue.outbox.sending import Sender, Unsent, describe, log
from babelqueue.outbox.sources import LeasingSource, PlainSource, lock_of
from babelqueue.outbox.store import LeasingStore, OutboxRecord, OutboxStore
from babelqueue.publishing.publisher import Publisher, publisher_of
from babelqueue.transports.base import Transport

USUAL_BATCH = 100
LARGEST_BATCH = 1_000
REFUSED_DELAY = 300.0
"""Seconds until a row that the transport refused is offered again, in case a setting changed."""
OUTAGE_PASSES = 3
"""After this many unconfirmed batches in a row, `drain` assumes an outage and stops."""
STORE_RETRY_DELAY = 1.0
SHUTDOWN_TIMEOUT = 30.0
STOP_CHECK_INTERVAL = 0.1


@dataclass
class OutboxRelayResult:
    published: int = 0
    failed: int = 0

    @property
    def attempted(self) -> int:
        return self.published + self.failed


class App(Protocol):
    """A `BabelQueue`."""

    publisher: Publisher


class BatchResult(Struct):
    """What became of one batch."""

    published: int
    unsent: list[Unsent]
    has_more: bool

    @property
    def failed(self) -> list[OutboxRecord]:
        return [record for group in self.unsent for record in group.records]


class OutboxRelay:
    """Given an app or an app's transport, it follows that app's queue and subscribers.

    After a failure it waits `backoff_step` seconds for each attempt, up to `backoff_cap`.
    `flush` and `drain` wait by calling `sleeper`.
    """

    DEFAULT_DRAIN_CEILING = 10_000

    def __init__(
        self,
        transport: Transport | App,
        store: OutboxStore,
        *,
        batch_size: int | None = None,
        backoff_step: float = 0.05,
        backoff_cap: float = 5.0,
        sleeper: Callable[[float], object] = time.sleep,
    ) -> None:
        if isinstance(transport, Transport):
            self._sender = Sender(transport, publisher_of(transport))
        elif isinstance(publisher := getattr(transport, "publisher", None), Publisher):
            self._sender = Sender(publisher.transport, publisher)
        else:
            raise ConfigurationError(
                f"a relay needs an app or a transport, not {type(transport).__name__}"
            )
        if not isinstance(store, OutboxStore):
            raise ConfigurationError(
                "a store needs save, fetch_unpublished, mark_published and mark_failed, "
                f"which {type(store).__name__} lacks"
            )
        self._store = store
        self._source = (
            LeasingSource(store) if isinstance(store, LeasingStore) else PlainSource(store)
        )
        self._lock = lock_of(store)
        self._can_grow = batch_size is None
        self._first_size = (
            USUAL_BATCH if batch_size is None else check_count("batch_size", batch_size)
        )
        self._batch_size = self._first_size
        self._backoff_step = seconds("backoff_step", backoff_step)
        self._backoff_cap = seconds("backoff_cap", backoff_cap)
        self._sleeper = sleeper
        self._is_stopping = False
        self._confirmed: list[str] = []
        """Rows that were sent, kept until the store records it so that none is sent twice."""

    def flush(self) -> OutboxRelayResult:
        """Publish one batch."""
        return self.drain(1)

    def drain(self, max_passes: int = 0) -> OutboxRelayResult:
        """Publish batches until the store is empty, or all that is left keeps failing."""
        self._batch_size = self._first_size
        result = OutboxRelayResult()
        failed_before: set[str] = set()
        unconfirmed_passes = 0
        for _ in range(check_count("max_passes", max_passes, 0) or self.DEFAULT_DRAIN_CEILING):
            done = self.run_once()
            failed = done.failed
            result.published += done.published
            result.failed += len(failed)
            if done.published:
                unconfirmed_passes = 0
                continue
            if failed:
                self._sleeper(self._backoff(failed))
            ids = {record.id for record in failed}
            unconfirmed_passes += not all(group.is_refused for group in done.unsent)
            if not done.has_more or ids <= failed_before or unconfirmed_passes >= OUTAGE_PASSES:
                break
            failed_before |= ids
        return result

    def run(self, *, poll_interval: float | timedelta = 0.2, handle_signals: bool = True) -> None:
        """Publish until `stop`, SIGTERM or SIGINT, through outages of the broker and the store."""
        interval = check_duration("poll_interval", poll_interval)
        try:
            with stop_on_signals(self.stop, SHUTDOWN_TIMEOUT, handle_signals):
                while not self._is_stopping:
                    self._rest(self._turn(interval))
        finally:
            self._is_stopping = False

    def stop(self) -> None:
        """Make `run` return after the current batch. Safe from any thread."""
        self._is_stopping = True

    def _turn(self, interval: float) -> float:
        """Publish one batch for `run`, and return the seconds to wait before the next."""
        try:
            done = self.run_once()
        except ConfigurationError:
            raise
        except Exception as error:
            log.error("the outbox's store failed, and the relay will retry: %r", describe(error))
            return max(interval, STORE_RETRY_DELAY)
        if done.published:
            return 0
        if not done.unsent:
            return interval
        if done.has_more:
            return self._backoff(done.failed) or interval
        # A leasing store keeps failed rows back by itself, so new ones need not wait with them.
        is_leasing = isinstance(self._source, LeasingSource)
        return interval if is_leasing else max(interval, self._backoff(done.failed))

    def _rest(self, duration: float) -> None:
        # Not an Event, which a signal handler cannot set safely.
        until = time.monotonic() + duration
        while not self._is_stopping and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, STOP_CHECK_INTERVAL))

    def run_once(self) -> BatchResult:
        """Publish one batch, and wait for nothing afterwards."""
        with self._lock:
            self._mark_confirmed()
            records, has_more = self._source.take(self._batch_size)
            unsent = self._source.hold(records, self._sender.send) if records else []
            failed = {record.id for group in unsent for record in group.records}
            self._confirmed = [record.id for record in records if record.id not in failed]
            self._mark_confirmed()
            for group in unsent:
                _report(group)
                delay = REFUSED_DELAY if group.is_refused else self._backoff(group.records)
                self._source.give_back(group, delay)
            is_backlog = self._can_grow and has_more and not unsent
            self._batch_size = _grown_size(records) if is_backlog else self._first_size
        self._sender.announce()
        return BatchResult(len(records) - len(failed), unsent, has_more)

    def _mark_confirmed(self) -> None:
        if self._confirmed:
            self._store.mark_published(self._confirmed)
            self._confirmed = []

    def _backoff(self, records: Sequence[OutboxRecord]) -> float:
        attempts = min(record.attempts for record in records) + 1
        return min(self._backoff_step * attempts, self._backoff_cap)


def _grown_size(records: Sequence[OutboxRecord]) -> int:
    """Each batch costs two commits, so a backlog of small rows goes faster in larger ones."""
    largest_row = max(len(record.body) for record in records)
    return max(USUAL_BATCH, min(BATCH_BYTES // (largest_row + 1), LARGEST_BATCH))


def _report(unsent: Unsent) -> None:
    first, count = unsent.records[0], len(unsent.records)
    if unsent.is_refused:
        text = "outbox row %r for %r cannot be sent, and stays until you mend or delete it: %r"
        log.error(text, first.id, first.queue, unsent.error)
    else:
        text = "%d outbox rows, from %r for %r, were not confirmed and will be sent again: %r"
        log.warning(text, count, first.id, first.queue, unsent.error)
