"""How far one partition has got, and how a commit says so.

A commit's offset is that of the first unsettled record. Its metadata lists the unsettled records
from there on, so that the next owner repeats no other, and knows their attempts and lapses.
"""

from collections import deque
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from babelqueue.core.messages import Delivery
from babelqueue.envelope.rules import INT64_MAX

Count = Annotated[int, Meta(ge=0, le=INT64_MAX)]
Commit = tuple[int, str]

MAX_METADATA = 4_000
"""Brokers accept 4,096 bytes by default."""
_MAX_SPANS = 300


class Entry(Struct, eq=False, gc=False):
    """A record that is fetched and not yet settled."""

    delivery: Delivery
    progress: "Progress"
    offset: int
    start: int
    """Just past the previous record. Offsets need not be consecutive."""
    size: int
    attempts: int = 0
    """Set by a retry in place."""
    due: int = 0
    """In Unix milliseconds."""
    may_be_running: bool = False


class Span(Struct, array_like=True, omit_defaults=True):
    """Unsettled offsets, from `start` to before `end`, as they stand if their owner vanishes."""

    start: Count
    end: Count
    lapses: Count = 0
    attempts: Count = 0
    due: Count = 0


class Metadata(Struct, tag="babelqueue-1", tag_field="format", omit_defaults=True):
    end: Count
    """Every offset before this is settled, unless it is in a span."""
    unsettled: list[Span]
    crashes: dict[int, Count] = {}
    """By offset. Older workers ignore members that they do not know."""


class Progress:
    def __init__(self, offset: int, metadata: str | None) -> None:
        """Carry on from a commit. The offset is negative if there is none."""
        self.entries: dict[int, Entry] = {}
        self.needs_commit = False
        self.is_leaving = False
        """Its partition is going, or has gone, to another member."""
        self.has_commit = offset >= 0
        self._position = offset
        inherited = _inherit(offset, metadata)
        self.crashes = inherited.crashes
        """By offset: how often a worker died while that record ran alone."""
        self._inherited_end = inherited.end
        self._inherited = deque(inherited.unsettled)

    def add(self, offset: int, delivery: Delivery, size: int) -> Entry | None:
        """None if an earlier owner settled this record."""
        if offset < self._position:
            self._rewind(offset)
        entry = Entry(
            delivery, self, offset, offset if self._position < 0 else self._position, size
        )
        self._position = offset + 1
        self.needs_commit = True
        if offset < self._inherited_end and not self._restore(entry):
            return None
        self.entries[offset] = entry
        return entry

    def commit(self, *, is_last: bool, room: int = MAX_METADATA) -> Commit | None:
        """What the next owner should find, should this be the last that it hears from us.

        Any fetched record may have started by the time we die, so each gets a first lapse, which is
        harmless, unless we know that this commit `is_last`. Only running ones get more.
        """
        if self._position < 0:
            return None
        least_lapses = 0 if is_last else 1
        spans: list[Span] = []
        span_state, end = None, -1
        for entry in self.entries.values():
            lapses = (entry.delivery.lapses + entry.may_be_running) or least_lapses
            state = (lapses, entry.attempts, entry.due)
            if entry.start != end or state != span_state:
                if len(spans) > _MAX_SPANS:
                    break
                span_state, span = state, Span(entry.start, 0, *state)
                spans.append(span)
            span.end = end = entry.offset + 1
        for each in self._inherited:
            if each.end > self._position:
                spans.append(msgspec.structs.replace(each, start=max(each.start, self._position)))
        return _encode(spans, max(self._position, self._inherited_end), self.crashes, room)

    def _restore(self, entry: Entry) -> bool:
        spans = self._inherited
        while spans and spans[0].end <= entry.offset:
            spans.popleft()
        if not spans or entry.offset < spans[0].start:
            return False
        span = spans[0]
        entry.delivery.lapses, entry.attempts, entry.due = span.lapses, span.attempts, span.due
        return True

    def _rewind(self, offset: int) -> None:
        """The log was truncated or replaced, so what was known from `offset` on is void."""
        self.entries = {at: entry for at, entry in self.entries.items() if at < offset}
        self._position = self._inherited_end = offset
        self._inherited.clear()
        self.crashes.clear()


def _inherit(offset: int, metadata: str | None) -> Metadata:
    try:
        inherited = msgspec.json.decode(metadata or "", type=Metadata)
    except msgspec.DecodeError:
        return Metadata(offset, [])
    # A tool may have moved the offset and kept the metadata.
    is_current = inherited.unsettled and inherited.unsettled[0].start == offset
    return inherited if is_current else Metadata(offset, [])


def _encode(spans: list[Span], end: int, crashes: dict[int, int], room: int) -> Commit:
    """Spans that do not fit are left out, and the next owner repeats everything from there."""
    while spans:
        text = msgspec.json.encode(Metadata(end, spans, crashes)).decode()
        if len(text) <= room and len(spans) <= _MAX_SPANS:
            return spans[0].start, text
        keep = len(spans) * 3 // 4
        spans, end = spans[:keep], spans[keep].start
    return end, ""
