"""The text that goes with a commit, and says which later records are still unsettled. Pure.

A commit's offset is that of the first unsettled record. With this text, the partition's next owner
repeats no settled record after it, and knows the attempts and lease expiries of the others.

Workers of earlier releases read `end` and the first five numbers of each span, and ignore the rest.
"""

import base64
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, json, msgpack

from babelqueue.envelope.rules import INT64_MAX

Count = Annotated[int, Meta(ge=0, le=INT64_MAX)]
Commit = tuple[int, str]

MAX_METADATA = 4_096
"""The default of the brokers' `offset.metadata.max.bytes`."""
MAX_LISTED = 300
"""The most spans that are written out in full."""
MAX_SPANS = 4_000
_RESERVED_BYTES = 135
"""Room that listed spans leave for the other members."""
_MAX_LISTED_LAPSES = 2
"""Earlier releases take each lease expiry beyond this for a crash, and may dead-letter for it."""


class Span(Struct, array_like=True, gc=False):
    """Unsettled offsets, from `start` to before `end`, as the next owner should find them."""

    start: Count
    end: Count
    lapses: Count = 0
    attempts: Count = 0
    due: Count = 0


class Unsettled(Struct):
    end: int
    """Every offset before this is settled, unless it is in a span."""
    spans: list[Span] = []
    crashes: dict[int, int] = {}
    """By offset: how often a worker died while that record ran alone."""

    def __contains__(self, offset: int) -> bool:
        at = bisect_right(self.spans, offset, key=lambda span: span.start)
        return offset >= self.end or (at > 0 and offset < self.spans[at - 1].end)

    def count_in(self, offsets: range) -> int:
        spans = [*self.spans, Span(self.end, offsets.stop)]
        return sum(len(range(max(s.start, offsets.start), min(s.end, offsets.stop))) for s in spans)


class _StoredSpan(Span):
    more_lapses: Count = 0


class _Stored(Struct, tag="babelqueue-1", tag_field="format", omit_defaults=True):
    end: Count
    unsettled: list[_StoredSpan]
    crashes: dict[int, Count] = {}
    more: str = ""
    """Compressed spans from `end` on, without their attempts and due times."""


def decode(offset: int, metadata: str | None) -> Unsettled:
    """Metadata that is not ours, or is not for this offset, says nothing."""
    try:
        stored = json.decode(metadata or "", type=_Stored)
        more = _decompress(stored.end, stored.more)
    except (msgspec.DecodeError, ValueError, zlib.error):
        return Unsettled(offset)
    # A tool may have moved the offset and kept the metadata.
    if not stored.unsettled or stored.unsettled[0].start != offset:
        return Unsettled(offset)
    spans = [
        Span(each.start, each.end, each.lapses + each.more_lapses, each.attempts, each.due)
        for each in stored.unsettled
    ]
    return Unsettled(more[-1].end if more else stored.end, spans + more[:-1], stored.crashes)


def encode(unsettled: Unsettled, room: int) -> Commit:
    """Spans that do not fit in `room` are left out, and the next owner repeats all from there."""
    # An empty last span marks the end.
    spans = [*unsettled.spans, Span(unsettled.end, unsettled.end)]
    count = min(len(unsettled.spans), MAX_LISTED + 1)
    while count:
        stored = _Stored(spans[count].start, [*map(_listed, spans[:count])], unsettled.crashes)
        left = room - len(json.encode(stored)) - len(',"more":""')
        fits = left >= 0 and len(json.encode(spans[:count])) <= room - _RESERVED_BYTES
        if fits and count <= MAX_LISTED:
            stored.more = _compress(spans[count : MAX_SPANS + 1], left)
            return spans[0].start, json.encode(stored).decode()
        count = count * 3 // 4
    return spans[0].start, ""


def _listed(span: Span) -> _StoredSpan:
    """As a list without its trailing zeros, which leaves room for compressed spans."""
    lapses = min(span.lapses, _MAX_LISTED_LAPSES)
    numbers = [span.start, span.end, lapses, span.attempts, span.due, span.lapses - lapses]
    while not numbers[-1]:
        numbers.pop()
    return numbers  # type: ignore[return-value]


def _compress(spans: Sequence[Span], room: int) -> str:
    """As many as fit. Of the last one only the start is kept, which becomes the end."""
    count = len(spans) - 1
    while count > 0:
        kept = spans[:count]
        gaps = [after.start - span.end for span, after in zip(kept, spans[1:], strict=False)]
        columns = [span.end - span.start for span in kept], [span.lapses for span in kept], gaps
        text = base64.b64encode(zlib.compress(msgpack.encode(columns))).decode()
        if len(text) <= room:
            return text
        count = count * room // len(text) * 9 // 10
    return ""


def _decompress(start: int, text: str) -> list[Span]:
    """The spans, and an empty one that marks the end."""
    if not text:
        return []
    packed = zlib.decompress(base64.b64decode(text))
    columns = msgpack.decode(packed, type=tuple[list[Count], list[Count], list[Count]])
    spans = []
    for length, lapses, gap in zip(*columns, strict=True):
        spans.append(Span(start, start + length, lapses))
        start += length + gap
    return [*spans, Span(start, start)]
