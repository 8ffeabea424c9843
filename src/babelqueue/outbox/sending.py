"""Sends one batch of rows, and says which of them failed and why."""

import logging
from collections.abc import Sequence

from msgspec import Struct

from babelqueue.core.messages import NO_DUPLICATES, Outgoing
from babelqueue.envelope.records import text_of
from babelqueue.exceptions import BabelQueueError, ConfigurationError, DuplicateIdError, unconfirmed
from babelqueue.outbox.rows import Announced, messages_of
from babelqueue.outbox.store import OutboxRecord
from babelqueue.publishing.publisher import Publisher
from babelqueue.schema.cleartext import refuse_cleartext
from babelqueue.transports.base import Transport

log = logging.getLogger("babelqueue.outbox")

_MAX_FAILING_QUEUES = 3
_GOLDEN_RATIO = 0.618034
"""Spreads the starting points of retries evenly, so that one soon misses a run of bad rows."""


class Unsent(Struct):
    """Rows that failed for one reason."""

    records: list[OutboxRecord]
    error: str
    is_refused: bool
    """This transport can never carry them, as opposed to a broker that did not confirm them."""


class _Copy(Struct):
    """A row's message, or one subscriber's copy of it."""

    record: OutboxRecord
    message: Outgoing
    error: str | None = None
    duplicate_of: str | None = None


class Sender:
    """With a `publisher`, rows follow its app's queue and subscribers, and fire its hooks."""

    def __init__(self, transport: Transport, publisher: Publisher | None) -> None:
        self._transport = transport
        self._publisher = publisher
        self._has_warned = False
        self._confirmed: list[_Copy] = []
        self._served: dict[str, set[str]] = {}
        """For a row that failed for some subscribers, the queues that need no second copy."""

    def send(self, records: Sequence[OutboxRecord]) -> list[Unsent]:
        unsent: list[Unsent] = []
        copies: list[_Copy] = []
        for record in records:
            try:
                copies += self._copies_of(record)
            except BabelQueueError as error:
                unsent.append(Unsent([record], describe(error), is_refused=True))
        # One refusal would fail a whole batch.
        if any(_may_be_refused(copy.message) for copy in copies):
            self._send_singly(copies)
        elif copies:
            self._send_together(copies)
        return unsent + self._record_outcomes(copies)

    def announce(self) -> None:
        """Fire the hooks for what was sent. Not part of `send`, which may be on another thread."""
        sent, self._confirmed = self._confirmed, []
        if not self._publisher:
            return
        new = [copy.message for copy in sent if not copy.duplicate_of]
        if any(each.job_options and each.job_options.track for each in new):
            self._load_tracking(self._publisher)
        self._publisher.middlewares.confirm(new, NO_DUPLICATES, None)
        if unheard := [copy for copy in sent if not isinstance(copy.message, Announced)]:
            duplicates = {at: id for at, copy in enumerate(unheard) if (id := copy.duplicate_of)}
            for published in self._publisher.middlewares.published:
                published([copy.message for copy in unheard], duplicates, None)

    def _load_tracking(self, publisher: Publisher) -> None:
        try:
            publisher.require_state("recording tracked jobs as queued")
        except ConfigurationError as error:
            if not self._has_warned:
                log.warning("a job's status is unknown until it runs, because %s", error)
            self._has_warned = True

    def _copies_of(self, record: OutboxRecord) -> list[_Copy]:
        messages = messages_of(record, self._publisher)
        for message in messages:
            self._transport.check(message)
        if not record.options:  # A row with options was checked when it was published.
            refuse_cleartext(messages[0].body)
        served = self._served.get(record.id, ())
        return [_Copy(record, message) for message in messages if message.queue not in served]

    def _send_together(self, copies: list[_Copy]) -> None:
        try:
            self._transport.send([copy.message for copy in copies])
        except Exception as error:
            failed = [copies[at] for at in unconfirmed(error, len(copies))]
            reason = describe(error)
            for copy in failed:
                copy.error = reason
            attempts = max(copy.record.attempts for copy in failed)
            if attempts and len(failed) > 1:
                self._send_singly(_rotated(failed, attempts))  # One may be failing them all.

    def _send_singly(self, copies: list[_Copy]) -> None:
        """After a failure the rest of that queue is skipped, so an outage costs few calls."""
        failing: dict[str, str] = {}
        for copy in copies:
            queue = copy.message.queue
            if queue in failing or (copy.error and len(failing) >= _MAX_FAILING_QUEUES):
                copy.error = copy.error or failing[queue]
                continue
            copy.error = None
            try:
                copy.duplicate_of = (self._transport.send([copy.message]) or NO_DUPLICATES).get(0)
            except DuplicateIdError as error:
                copy.duplicate_of = copy.message.summary.id
                log.error("outbox row %r was dropped: %s", copy.record.id, error)
            except Exception as error:
                copy.error = failing[queue] = describe(error)

    def _record_outcomes(self, copies: list[_Copy]) -> list[Unsent]:
        failed = {copy.record.id: (copy.record, copy.error) for copy in copies if copy.error}
        for copy in copies:
            if not copy.error:
                self._confirmed.append(copy)
                if copy.record.id in failed:
                    self._served.setdefault(copy.record.id, set()).add(copy.message.queue)
                else:
                    self._served.pop(copy.record.id, None)
        groups: dict[str, Unsent] = {}
        for record, error in failed.values():
            groups.setdefault(error, Unsent([], error, is_refused=False)).records.append(record)
        return list(groups.values())


def _may_be_refused(message: Outgoing) -> bool:
    options = message.options
    return bool(options and (options.own_id or options.dedupe_key or options.max_pending))


def _rotated(copies: list[_Copy], attempts: int) -> list[_Copy]:
    """Start each attempt at a different row, keeping rows that share a key in order."""
    runs: dict[object, list[_Copy]] = {}
    for position, copy in enumerate(copies):
        runs.setdefault(copy.message.key or position, []).append(copy)
    turns = list(runs.values())
    start = int(attempts * _GOLDEN_RATIO % 1 * len(turns))
    return [copy for run in turns[start:] + turns[:start] for copy in run]


def describe(error: Exception) -> str:
    # PostgreSQL's text cannot hold NUL.
    return f"{type(error).__name__}: {text_of(error)}".replace("\0", r"\x00")
