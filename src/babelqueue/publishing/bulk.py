"""`publish_many`: any number of payloads, in confirmed batches."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Outgoing
from babelqueue.exceptions import BabelQueueError, ConfigurationError, PublishError
from babelqueue.publishing.publisher import Publication

BATCH_ITEMS = 1_000


class BulkPublish:
    def __init__(self, publication: Publication, payloads: object) -> None:
        options = publication.options
        if isinstance(payloads, Mapping | str | bytes):
            raise ConfigurationError(
                "publish_many takes an iterable of payloads; use publish for one"
            )
        if options and (options.own_id or options.dedupe_key):
            raise ConfigurationError(
                "id and dedupe_key name one message; call publish for each, inside a transaction"
            )
        if publication.job_options and publication.job_options.debounce_key:
            raise ConfigurationError(
                "with one debounce_key, only the last payload would run; call publish for each"
            )
        self._publication = publication
        self._batch_items = BATCH_ITEMS
        if options and options.max_pending:
            # A batch waits until all of it fits, which must not need the queue to run dry.
            self._batch_items = min(BATCH_ITEMS, options.max_pending // 10 + 1)
        self._ids: list[str] = []
        self._batch: list[Outgoing] = []
        self._items = self._bytes = 0
        self._is_abandoned = False
        """Set when `apublish_many` is cancelled, since its thread cannot be."""

    def send_all(self, payloads: Iterable[Any]) -> list[str]:
        try:
            for data in payloads:
                if self._is_abandoned:
                    break
                if self._add(data):
                    self._flush()
            self._flush()
        except Exception as error:
            self._note_progress(error)
            raise
        return self._ids

    async def send_all_async(self, payloads: Iterable[Any] | AsyncIterable[Any]) -> list[str]:
        from babelqueue.core.threads import in_thread, long_calls

        # The caller's connection belongs to the event loop, so it cannot be used from a thread.
        is_on_connection = self._publication.destination is not self._publication.publisher
        flush = (
            self._flush_async if is_on_connection else lambda: in_thread(long_calls, self._flush)
        )
        if not isinstance(payloads, AsyncIterable) and not is_on_connection:
            try:
                return await in_thread(long_calls, self.send_all, payloads)
            finally:
                self._is_abandoned = True
        try:
            async for data in payloads if isinstance(payloads, AsyncIterable) else _each(payloads):
                if self._add(data):
                    await flush()
            await flush()
        except Exception as error:
            self._note_progress(error)
            raise
        return self._ids

    def _add(self, data: Any) -> bool:
        """True when the batch is full."""
        for message in self._publication.messages(data):
            self._batch.append(message)
            self._bytes += len(message.body)
        self._items += 1
        return self._items >= self._batch_items or self._bytes >= BATCH_BYTES

    def _flush(self) -> None:
        if self._items and not self._is_abandoned:
            with self._sending() as batch:
                self._publication.destination.send(batch)

    async def _flush_async(self) -> None:
        if self._items:
            with self._sending() as batch:
                await self._publication.destination.send_async(batch)

    @contextmanager
    def _sending(self) -> Iterator[list[Outgoing]]:
        batch, copies = self._batch, len(self._batch) // self._items
        self._batch, self._items, self._bytes = [], 0, 0
        try:
            yield batch
        except PublishError as error:
            error.unconfirmed = sorted({len(self._ids) + at // copies for at in error.unconfirmed})
            raise
        self._ids += [message.summary.id for message in batch[::copies]]

    def _note_progress(self, error: Exception) -> None:
        """Say how far it got, so that the caller can resume it."""
        position, sent = len(self._ids) + self._items, len(self._ids)
        progress = f"at item {position:,}; the first {sent:,} were published"
        # Through vars(), since the caller's iterable may raise a frozen exception.
        vars(error)["published"] = self._ids
        if isinstance(error, BabelQueueError):
            error.args = (f"{error} ({progress})",)
        else:
            vars(error).setdefault("__notes__", []).append(f"publish_many stopped {progress}")


async def _each(payloads: Iterable[Any]) -> AsyncIterator[Any]:
    for data in payloads:
        yield data
