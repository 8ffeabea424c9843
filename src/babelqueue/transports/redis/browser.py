"""Reads the lists and sorted sets of a queue in place, with the steps of browse.lua.

Redis gives an entry no name. So a ref holds where the entry was and a digest of it, and an entry
that has moved is searched for from there. Identical entries of a list cannot be told apart.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from babelqueue.core.batching import batches
from babelqueue.core.messages import Delivery
from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Scan
from babelqueue.transports.browser import (
    Browser,
    Index,
    Message,
    Page,
    QueueNames,
    bad_ref,
    parse_ref,
)
from babelqueue.transports.redis import frames
from babelqueue.transports.redis.admin import RedisAdmin
from babelqueue.transports.redis.discovery import QueueFinder
from babelqueue.transports.redis.layouts import Layout
from babelqueue.transports.redis.scripts import BATCH_MESSAGES

_Part = Literal["ready", "delayed", "processing", "leases"]
_MAX_PUSHED_BACK = 10 * BATCH_MESSAGES
"""How far from the head an entry can have moved, as workers released messages ahead of it."""
_ANYWHERE = 2**32


class _Place(NamedTuple):
    """What a ref holds. Only the delayed set has a score here, as renewals change a lease's."""

    part: _Part
    score: float
    offset: Index
    digest: Annotated[str, Meta(pattern=r"^\d{1,10}-[0-9a-f]{12}\Z")]
    following: Annotated[str, Meta(pattern=r"^(\d{1,10}-[0-9a-f]{12})?\Z")] = ""
    """The digest of the next entry, so that a cursor outlives the deletion of its own."""


class _Found(NamedTuple):
    offset: int
    value: bytes
    score: bytes


class RedisBrowser(Browser):
    states = ("ready", "delayed", "in_flight")

    def __init__(self, admin: RedisAdmin, layout: Layout, finder: QueueFinder) -> None:
        self._admin = admin
        self._layout = layout
        self._finder = finder
        self._reserved: _Part = "processing" if layout.has_processing_list else "leases"

    def queues(self, seconds: float = math.inf) -> QueueNames:
        return self._finder.queues(seconds)

    def page(self, queue: str, state: str, after: str | None, limit: int) -> Page:
        now = self._admin.now(queue)
        all_parts: dict[str, list[tuple[_Part, float, float]]] = {
            "ready": [("ready", -math.inf, math.inf), ("delayed", -math.inf, now)],
            "delayed": [("delayed", now, math.inf)],
            "in_flight": [(self._reserved, -math.inf, math.inf)],
        }
        parts = all_parts.get(state, [])
        score, offset = 0.0, 0
        if after is not None:
            place = self._parse(after)
            while parts and parts[0][0] != place.part:
                del parts[0]
            if not parts:
                raise bad_ref(after)
            score, offset = place.score, self._offset_after(queue, place)
        for part, lowest, highest in parts:
            count = min(limit, BATCH_MESSAGES)
            start = score if after is not None and part == "delayed" else -math.inf
            reply = self._admin.browse(queue, "read", part, start, offset, count, lowest, highest)
            if messages := self._messages(queue, part, now, *reply):
                return Page(messages, messages[-1].ref)
            after, offset = None, 0
        return Page([], None)

    def get(self, queue: str, ref: str) -> Message | None:
        place = self._parse(ref)
        if self._was_removed(queue, place) or not (found := self._find(queue, place)):
            return None
        score = found.score
        if place.part == "processing":
            score = self._deadlines(queue).get(place.digest.encode(), b"")
        return self._message(queue, place.part, self._admin.now(queue), found.value, score, ref)

    def delete(self, queue: str, ref: str) -> bool:
        place = self._parse(ref)
        if not self._find(queue, place, "delete"):
            return False
        if place.part == "processing":
            self._find(queue, place._replace(part="leases"), "delete")
        return True

    def end_delay(self, queue: str, ref: str) -> bool:
        place = self._parse(ref)
        return place.part == "delayed" and bool(self._find(queue, place, "make_ready"))

    def scan_of(self, queue: str, refs: Sequence[str]) -> Scan:
        def deliveries() -> Iterator[Delivery]:
            seen = set()
            for ref, place in places.items():
                found = self._find(queue, place) if place.part in ("ready", "delayed") else None
                if (
                    found
                    and (at := (place.part, place.score, found.offset, place.digest)) not in seen
                ):
                    seen.add(at)
                    yield self._delivery(found.value, ref)

        places = {ref: self._parse(ref) for ref in refs}
        return _ScanOf(queue, deliveries(), self.delete)

    def unleased(self, queue: str, limit: int) -> list[Message]:
        if not self._layout.has_processing_list:
            return []
        leases, found = self._leases(queue), []
        unmatched = leases.copy()
        for message in self.messages(queue, "in_flight"):
            digest = self._parse(message.ref).digest
            unmatched[digest] -= 1
            if unmatched[digest] < 0:
                found.append((digest, message))
                if len(found) == limit:
                    break
        # A worker of ours may have reserved some of them after the leases were read.
        newer = self._leases(queue) - leases
        return [message for digest, message in found if digest not in newer]

    def requeue(self, queue: str, ref: str) -> bool:
        place = self._parse(ref)
        return place.part == "processing" and bool(self._find(queue, place, "make_ready"))

    def _parse(self, ref: str) -> _Place:
        place = parse_ref(ref, _Place)
        if math.isnan(place.score) or place.part not in ("ready", "delayed", self._reserved):
            raise bad_ref(ref)
        return place

    def _offset_after(self, queue: str, place: _Place) -> int:
        if place.following:
            following = place._replace(offset=place.offset + 1, digest=place.following)
            if found := self._find(queue, following):
                return found.offset
        # If both have gone, workers have taken them and all that was before them.
        return found.offset + 1 if (found := self._find(queue, place)) else 0

    def _was_removed(self, queue: str, place: _Place) -> bool:
        """True if the next entry is still near and this one is not. It saves a long search."""

        def near(offset: int, digest: str) -> list[Any]:
            step = self._admin.browse(queue, "find", place.part, 0, offset, 0, digest, "read")
            return step if len(step) > 1 else []

        if place.part != "ready" or not place.following or near(place.offset, place.digest):
            return False
        follower = near(place.offset + 1, place.following)
        return bool(follower) and not near(follower[0], place.digest)

    def _find(self, queue: str, place: _Place, action: str = "read") -> _Found | None:
        score = place.score if place.part == "delayed" else -math.inf
        furthest = _ANYWHERE if place.part == "leases" else place.offset + _MAX_PUSHED_BACK
        for offset, lowest in ((place.offset, 0), (furthest, place.offset + 1)):
            while offset >= lowest:
                arguments = place.part, score, offset, lowest, place.digest, action
                offset, *entry = self._admin.browse(queue, "find", *arguments)
                if entry:
                    return _Found(offset, *entry)
        return None

    def _leases(self, queue: str) -> Counter[str]:
        digests: Counter[str] = Counter()
        cursor = None
        while cursor != b"0":
            cursor, found = self._admin.browse(queue, "digests", "leases", 0, cursor or 0)
            digests.update(digest.decode() for digest in found)
        return digests

    def _deadlines(self, queue: str) -> dict[bytes, bytes]:
        """Of the leases that end first, by digest. Reading them all could take long."""
        everything = -math.inf, 0, BATCH_MESSAGES, -math.inf, math.inf
        _, digests, scores, *_ = self._admin.browse(queue, "read", "leases", *everything)
        return dict(zip(digests, scores, strict=True))

    def _messages(self, queue: str, part: _Part, now: float, *reply: Any) -> list[Message]:
        values, digests, scores, offset, following = reply
        if part == "processing" and values:
            deadlines = self._deadlines(queue)
            scores = [deadlines.get(digest, b"") for digest in digests]
        names = [digest.decode() for digest in (*digests, following)]
        messages = []
        for at, value in enumerate(values):
            score = scores[at] if scores else b""
            start = "0"
            if part == "delayed":
                start = score.decode().replace("+", "")
                offset = 0 if at and score != scores[at - 1] else offset
            ref = f"{part}~{start}~{offset}~{names[at]}~{names[at + 1]}"
            messages.append(self._message(queue, part, now, value, score, ref))
            offset += 1
        return messages

    def _message(
        self, queue: str, part: _Part, now: float, value: bytes, score: bytes, ref: str
    ) -> Message:
        delivery = self._delivery(value, ref)
        seconds = float(score or "inf")
        time = int(seconds * 1000) if abs(seconds) < 2**53 else None
        contents = delivery.body, delivery.headers, ref
        if part in ("processing", "leases"):
            return Message(queue, "in_flight", *contents, leased_until=time)
        if part == "delayed" and seconds > now:
            return Message(queue, "delayed", *contents, due_at=time)
        return Message(queue, "ready", *contents)

    def _delivery(self, value: bytes, ref: str) -> Delivery:
        delivery = Delivery(value, ref)
        if self._layout.headers:
            frames.unframe((delivery,))
        return delivery


class _ScanOf(Scan):
    """A receipt is a ref."""

    def __init__(
        self, queue: str, deliveries: Iterator[Delivery], delete: Callable[[str, str], bool]
    ) -> None:
        self._queue = queue
        self._deliveries = deliveries
        self._delete = delete

    def __iter__(self) -> Iterator[list[Delivery]]:
        return batches(self._deliveries, lambda delivery: len(delivery.body), BATCH_MESSAGES)

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        # The last first, so that the others stay where their refs say.
        removed = sum(self._delete(self._queue, each.receipt) for each in reversed(deliveries))
        if removed < len(deliveries):
            raise TransportError(f"another program is taking messages from {self._queue!r}")
