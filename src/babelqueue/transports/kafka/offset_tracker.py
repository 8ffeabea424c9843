"""Which fetched records of one partition are unsettled, and so what to commit for it."""

import time
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka import commit_metadata
from babelqueue.transports.kafka.commit_metadata import (
    MAX_LISTED,
    MAX_METADATA,
    MAX_SPANS,
    Commit,
    Span,
    Unsettled,
)

_SPAN_BYTES = 40
"""About what a span with a due time takes in the metadata."""


class PendingRecord(Struct, eq=False, gc=False):
    """A record that is fetched and not yet settled."""

    delivery: Delivery
    tracker: "OffsetTracker"
    offset: int
    start: int
    """Just past the previous record. Offsets need not be consecutive."""
    size: int
    attempts: int = 0
    """Set by a retry in place."""
    due: int = 0
    """When its backoff ends, in Unix milliseconds. 0 once it may go out."""
    may_be_running: bool = False


class OffsetTracker:
    def __init__(self, offset: int, metadata: str | None) -> None:
        """Carry on from a commit. The offset is negative if there is none."""
        inherited = commit_metadata.decode(offset, metadata)
        self.pending: dict[int, PendingRecord] = {}
        self.crashes = inherited.crashes
        self.needs_commit = False
        self.is_revoked = False
        """Its partition is going, or has gone, to another member."""
        self.has_commit = offset >= 0
        self.position = offset
        self._inherited_end = inherited.end
        self._inherited = deque(inherited.spans)

    def add(self, offset: int, delivery: Delivery, size: int) -> PendingRecord | None:
        """None if an earlier owner settled this record."""
        if offset < self.position:
            self._rewind(offset)
        start = offset if self.position < 0 else self.position
        record = PendingRecord(delivery, self, offset, start, size)
        self.position = offset + 1
        self.needs_commit = True
        if offset < self._inherited_end and not self._restore(record):
            return None
        self.pending[offset] = record
        return record

    def commit(self, *, is_last: bool, room: int = MAX_METADATA) -> Commit | None:
        """The offset and metadata for the next owner, in case this worker dies before its next.

        Any fetched record may have started by then, so each is written with at least one lease
        expiry, unless this commit `is_last`. Only records that the worker holds get a further one.
        """
        if self.position < 0:
            return None
        least_lapses = 0 if is_last else 1
        most_exact = room // _SPAN_BYTES
        spans = self._spans(least_lapses, most_exact, None)
        if len(spans) > most_exact:
            spans = self._spans(least_lapses, MAX_SPANS, round(time.time() * 1000))
        for each in self._inherited:
            if each.end > self.position:
                spans.append(replace(each, start=max(each.start, self.position)))
        end = max(self.position, self._inherited_end)
        return commit_metadata.encode(Unsettled(end, spans, self.crashes), room)

    def _spans(self, least_lapses: int, most: int, now: int | None) -> list[Span]:
        """It stops beyond `most`. With `now`, due times are rounded, so that neighbours merge."""
        spans: list[Span] = []
        span_state, end, is_listed = None, -1, True
        for record in self.pending.values():
            lapses = (record.delivery.lapses + record.may_be_running) or least_lapses
            if (due := record.due) and now and is_listed:
                due = _rounded_up(due, now)
            state = (lapses, record.attempts, due) if is_listed else lapses
            if record.start != end or state != span_state:
                if len(spans) > most:
                    break
                span_state, is_listed = state, len(spans) < MAX_LISTED
                span = Span(record.start, 0, lapses, record.attempts, due)
                spans.append(span)
            span.end = end = record.offset + 1
        return spans

    def _restore(self, record: PendingRecord) -> bool:
        spans = self._inherited
        while spans and spans[0].end <= record.offset:
            spans.popleft()
        if not spans or record.offset < spans[0].start:
            return False
        span = spans[0]
        record.delivery.lapses, record.attempts, record.due = span.lapses, span.attempts, span.due
        return True

    def _rewind(self, offset: int) -> None:
        """The log was truncated or replaced, so what was known from `offset` on is void."""
        self.pending = {at: record for at, record in self.pending.items() if at < offset}
        self.position = self._inherited_end = offset
        self._inherited.clear()
        self.crashes.clear()


def _rounded_up(due: int, now: int) -> int:
    """By at most a quarter of the time that is left, or a quarter of a second."""
    step = 1 << (max(due - now, 1024).bit_length() - 3)
    return due + -due % step if due > now else 0
