"""Sends the rows of a transaction that has just committed. What fails is left to a worker."""

import logging
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Outgoing
from babelqueue.django.pending import COMMITTER, PendingStore
from babelqueue.exceptions import DuplicateIdError, PublishError
from babelqueue.outbox.sending import describe, unconfirmed
from babelqueue.outbox.sources import while_renewing
from babelqueue.publishing.publisher import Publisher
from babelqueue.publishing.stream import BATCH_ITEMS

log = logging.getLogger("babelqueue.django")


class Saved(Struct):
    """The rows of one publish."""

    ids: list[str]
    messages: Sequence[Outgoing]
    saved_at: float


Batch = dict[str, Outgoing]
"""The messages of one call to the broker, by their rows' ids."""


def send_saved(publisher: Publisher, store: PendingStore, publishes: list[Saved]) -> None:
    """Never raises: the work is committed, and Django would skip its later callbacks."""
    failing: dict[str, Exception] = {}
    for chunk in _chunks(publishes):
        try:
            _Sending(publisher, store, failing).run(chunk)
        except Exception as error:
            log.error("a worker will relay the messages of a commit: %r", describe(error))


class _Sending:
    def __init__(
        self, publisher: Publisher, store: PendingStore, failing: dict[str, Exception]
    ) -> None:
        self._publisher = publisher
        self._store = store
        self._failing = failing
        """A queue that has failed is not tried again, so that a commit waits for it only once."""
        self._finished: list[str] = []
        self._unsent: dict[Exception, list[str]] = {}
        self._outcomes: list[tuple[list[Outgoing], Exception | None]] = []

    def run(self, chunk: list[Saved]) -> None:
        store = self._store
        ids = [id for saved in chunk for id in saved.ids]
        # The lease ran while the transaction did, so a relay may be free to take the rows.
        is_stale = time.time() - chunk[0].saved_at > store.lease / 3
        held = store.reclaim(ids) if is_stale else set(ids)
        rows = {id: message for batch in _batches(chunk, held) for id, message in batch.items()}
        if behind := store.behind_their_key(rows):
            store.release(COMMITTER, behind, "an earlier message with its key is unsent", 0)
        batches = _batches(chunk, held.difference(behind))
        while_renewing(store, COMMITTER, ids, lambda: self._send_all(batches))
        try:
            store.mark_published(self._finished)
            for error, unsent in self._unsent.items():
                text = "%d messages were not sent at the commit, and a worker will relay them: %r"
                log.warning(text, len(unsent), describe(error))
                store.release(COMMITTER, unsent, describe(error), 0)
        finally:
            for messages, failure in self._outcomes:
                self._publisher.announce(messages, failure)

    def _send_all(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._send(batch)

    def _send(self, batch: Batch) -> None:
        for id, message in list(batch.items()):
            if earlier := self._failing.get(message.queue):
                self._leave({id: batch.pop(id)}, earlier)
        if not batch:
            return
        try:
            self._publisher.transport.send(list(batch.values()))
        except DuplicateIdError as error:
            log.error("a message was not published at the commit: %s", error)
            self._outcomes.append((list(batch.values()), error))
        except Exception as error:
            ids = list(batch)
            self._leave({ids[at]: batch.pop(ids[at]) for at in unconfirmed(error, len(ids))}, error)
            self._outcomes.append((list(batch.values()), None))
        else:
            self._outcomes.append((list(batch.values()), None))
        self._finished += batch

    def _leave(self, batch: Batch, error: Exception) -> None:
        self._unsent.setdefault(error, []).extend(batch)
        self._failing |= {message.queue: error for message in batch.values()}
        # Its positions count through the whole batch, of which this may be a part.
        reported = PublishError(str(error)) if isinstance(error, PublishError) else error
        self._outcomes.append((list(batch.values()), reported))


def _chunks(publishes: list[Saved]) -> Iterator[list[Saved]]:
    chunk: list[Saved] = []
    count = size = 0
    for saved in publishes:
        if count >= BATCH_ITEMS or size >= BATCH_BYTES:
            yield chunk
            chunk, count, size = [], 0, 0
        chunk.append(saved)
        count += len(saved.messages)
        size += sum(len(message.body) for message in saved.messages)
    yield chunk


def _batches(chunk: list[Saved], held: set[str]) -> list[Batch]:
    batches: list[Batch] = [{}]
    for saved in chunk:
        rows = {id: each for id, each in zip(saved.ids, saved.messages, strict=True) if id in held}
        # A placement may be refused, and would take its whole batch with it.
        if any(message.options for message in saved.messages):
            batches += rows, {}
        else:
            batches[-1] |= rows
    return batches
