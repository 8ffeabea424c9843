"""Kafka cannot delete one record, so a topic beside it lists the offsets that were removed.

A commit would not do: it cannot skip, it expires, and a group with workers refuses ours.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

_CHUNK = 1024


class _Removal(Struct):
    """One record of a `.removed` topic."""

    topic_id: str
    """A topic that is created again has a new id, and uses the same offsets for other records."""
    chunks: list[tuple[int, int, str]]
    """A partition, a chunk's number, and a bit for each of its offsets, in hexadecimal."""


def removals_topic(topic: str) -> str:
    return f"{topic[:241]}.removed"


class RemovedOffsets:
    """A set of one topic's offsets, at a bit each."""

    def __init__(self, topic_id: str, removed: Iterable[tuple[int, int]] = ()) -> None:
        self._topic_id = topic_id
        self._bits: defaultdict[tuple[int, int], int] = defaultdict(int)
        for partition, offset in removed:
            self._bits[partition, offset // _CHUNK] |= 1 << offset % _CHUNK

    def __contains__(self, place: Any) -> bool:
        partition, offset = place
        return bool(self._bits.get((partition, offset // _CHUNK), 0) >> offset % _CHUNK & 1)

    def trim(self, offsets: dict[int, range]) -> dict[int, range]:
        """Each partition's offsets, from the first that was not removed."""
        trimmed = {}
        for partition, each in offsets.items():
            start = each.start
            while (partition, start) in self:
                bits = self._bits[partition, start // _CHUNK] >> start % _CHUNK
                start += (bits ^ (bits + 1)).bit_length() - 1  # the run of ones at the low end
            trimmed[partition] = range(start, each.stop)
        return trimmed

    def count_from(self, starts: dict[int, int]) -> int:
        """How many lie at or after their partition's start."""
        return sum(
            (bits >> max(starts[partition] - chunk * _CHUNK, 0)).bit_count()
            for (partition, chunk), bits in self._bits.items()
            if partition in starts
        )

    def encode(self) -> bytes:
        chunks = [(*place, f"{bits:x}") for place, bits in self._bits.items()]
        return msgspec.json.encode(_Removal(self._topic_id, chunks))

    def merge(self, encoded: bytes) -> None:
        """Raises `ValueError` for bytes that `encode` did not make."""
        note = msgspec.json.decode(encoded, type=_Removal)
        if note.topic_id == self._topic_id:
            for partition, chunk, bits in note.chunks:
                self._bits[partition, chunk] |= int(bits, 16)
