"""Sends the rows of a transaction that has just committed. What fails is left to a worker."""

import logging
import time
from collections.abc import Sequence

from msgspec import Struct

from babelqueue.core.batching import batches
from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing
from babelqueue.django.pending import COMMITTER, PendingStore
from babelqueue.exceptions import DuplicateIdError, PublishError, unconfirmed
from babelqueue.outbox.sending import describe
from babelqueue.outbox.sources import while_renewing
from babelqueue.publishing.bulk import BATCH_ITEMS
from babelqueue.publishing.publisher import Publisher

log = logging.getLogger("babelqueue.django")


class Saved(Struct):
    """The rows of one publish."""

    ids: list[str]
    messages: Sequence[Outgoing]
    saved_at: float

    def size(self) -> int:
        return sum(len(message.body) for message in self.messages)


Batch = dict[str, Outgoing]
"""The messages of one call to the broker, by their rows' ids."""


def send_saved(publisher: Publisher, store: PendingStore, publishes: list[Saved]) -> None:
    """Never raises: the work is committed, and Django would skip its later callbacks."""
    failing: dict[str, Exception] = {}
    max_copies = max((len(saved.messages) for saved in publishes), default=1)
    for chunk in batches(publishes, Saved.size, max(BATCH_ITEMS // max_copies, 1)):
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
        self._outcomes: list[tuple[list[Outgoing], Duplicates, Exception | None]] = []

    def run(self, chunk: list[Saved]) -> None:
        store = self._store
        ids = [id for saved in chunk for id in saved.ids]
        # The lease ran while the transaction did, so a relay may be free to take the rows.
        is_stale = time.time() - chunk[0].saved_at > store.lease / 3
        held = store.reclaim(ids) if is_stale else set(ids)
        rows = {id: message for batch in _sends_of(chunk, held) for id, message in batch.items()}
        if behind := store.behind_their_key(rows):
            store.release(COMMITTER, behind, "an earlier message with its key is unsent", 0)
        sends = _sends_of(chunk, held.difference(behind))
        while_renewing(store, COMMITTER, ids, lambda: self._send_all(sends))
        try:
            store.mark_published(self._finished)
            for error, unsent in self._unsent.items():
                text = "%d messages were not sent at the commit, and a worker will relay them: %r"
                log.warning(text, len(unsent), describe(error))
                store.release(COMMITTER, unsent, describe(error), 0)
        finally:
            for outcome in self._outcomes:
                self._publisher.announce(*outcome)

    def _send_all(self, sends: list[Batch]) -> None:
        for batch in sends:
            self._send(batch)

    def _send(self, batch: Batch) -> None:
        for id, message in list(batch.items()):
            if earlier := self._failing.get(message.queue):
                self._leave({id: batch.pop(id)}, earlier)
        if not batch:
            return
        try:
            duplicates = self._publisher.transport.send(list(batch.values())) or NO_DUPLICATES
        except DuplicateIdError as error:
            log.error("a message was not published at the commit: %s", error)
            self._outcomes.append((list(batch.values()), NO_DUPLICATES, error))
        except Exception as error:
            ids = list(batch)
            self._leave({ids[at]: batch.pop(ids[at]) for at in unconfirmed(error, len(ids))}, error)
            self._outcomes.append((list(batch.values()), NO_DUPLICATES, None))
        else:
            self._outcomes.append((list(batch.values()), duplicates, None))
        self._finished += batch

    def _leave(self, batch: Batch, error: Exception) -> None:
        self._unsent.setdefault(error, []).extend(batch)
        self._failing |= {message.queue: error for message in batch.values()}
        # The error's positions refer to the whole send, and this may be only a part of it.
        reported = PublishError(str(error)) if isinstance(error, PublishError) else error
        self._outcomes.append((list(batch.values()), NO_DUPLICATES, reported))


def _sends_of(chunk: list[Saved], held: set[str]) -> list[Batch]:
    sends: list[Batch] = [{}]
    for saved in chunk:
        rows = {id: each for id, each in zip(saved.ids, saved.messages, strict=True) if id in held}
        # A message with enqueue options may be refused, which would fail its whole batch.
        if any(message.options for message in saved.messages):
            sends += rows, {}
        else:
            sends[-1] |= rows
    return sends
