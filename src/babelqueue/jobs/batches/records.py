"""A batch in the state store: a head with the counts, and parts with each member's outcome.

A part is *declared* once its members have all been sent, and only declared parts are counted. So a
sender that dies halfway leaves no member that the batch would wait for.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from babelqueue.jobs.runs import Member, State
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import time_of
from babelqueue.state.base import Delete, Group, Key, Put, Record, version_of
from babelqueue.state.codec import Codec

PART_SIZE = 1_000
BatchState = Literal["open", "running", "finishing", "finished", "abandoned", "unknown"]
_OUTCOMES: dict[State, int] = {"succeeded": 1, "failed": 2, "cancelled": 3}
_WAITING = 0
_INDEX = "batches", "all"
_FAR_FUTURE_MS = 10**15


class Head(Struct, array_like=True):
    """Add new fields at the end, with defaults."""

    state: BatchState
    then: str
    created_at: float
    expires_at: float
    counts: list[int]
    """Of the declared members: those that wait, and then those with each of `_OUTCOMES`."""
    is_cancelled: bool = False
    finished_at: float = 0.0
    queues: list[str] = []
    """Those of its members and of `then`, sorted."""


class Part(Struct, array_like=True):
    outcomes: bytearray
    is_declared: bool = False
    added: dict[str, int] = {}
    """Until it is declared: the parts that its members have sent, which are declared with it."""

    def has_outcome(self, index: int, state: State) -> bool:
        return self.outcomes[index : index + 1] == bytes([_OUTCOMES[state]])


HEADS, PARTS = Codec(Head), Codec(Part)


class BatchStatus(Struct, frozen=True):
    id: str
    state: BatchState
    then: str = ""
    total: int = 0
    pending: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    is_cancelled: bool = False
    created_at: datetime | None = None
    finished_at: datetime | None = None
    queues: tuple[str, ...] = ()
    """Those of its members and of `then`."""


class Change(Struct):
    """What has happened to one batch."""

    id: str
    ends: list[tuple[Member, State, Mapping[str, int]]] = []
    """Members that have ended, each with the size of each part that its handler sent."""
    sent: Mapping[str, int] = {}
    """The same for the producer."""
    queues: set[str] = set()
    """Those that members were sent to."""
    state: BatchState | None = None
    cancel: bool = False
    head: Head | None = None
    """Set by `apply`, unless the batch has expired."""


def head_key(batch: str) -> Key:
    return Key("batch", "head", batch)


def then_key(batch: str) -> Key:
    return Key("batch", "then", batch)


def part_key(batch: str, part: str) -> Key:
    return Key("batch", f"part {part}", batch)


def member_in(extensions: Mapping[str, Any]) -> Member | None:
    match extensions.get("batch"):
        case [str(batch), str(part), int(index)] if batch and 0 <= index < PART_SIZE:
            return Member(batch, part, index)
    return None


def create(
    store: JobStore, batch: str, then: str, then_message: bytes, ttl: float, then_queue: str = ""
) -> None:
    now = store.now()
    head = Head("open", then, now, now + ttl, [0] * (1 + len(_OUTCOMES)))
    head.queues = [then_queue] if then_queue else []
    records = Put(head_key(batch), HEADS.encode(head), ttl), Put(then_key(batch), then_message, ttl)
    store.state.commit([records, [Put(_index_key(batch, head), b"", ttl)]])


def apply(store: JobStore, changes: Sequence[Change]) -> None:
    """Safe to repeat: no member is counted twice, and no part is declared twice."""
    while changes:
        keys = list({key: None for change in changes for key in _keys_of(change)})
        records = dict(zip(keys, store.state.get(keys), strict=True))
        _read_added(store, changes, records)
        groups = [_writes_of(store, change, records) for change in changes]
        outcomes = store.state.commit(groups)
        changes = [each for each, done in zip(changes, outcomes, strict=True) if not done.applied]


def retire(store: JobStore, changes: Sequence[Change]) -> None:
    """For batches that have ended: `then` is dropped, and the listing expires with the head."""
    heads = [(change.id, change.head) for change in changes if change.head]
    groups: list[Group] = [[Put(_index_key(batch, head), b"", store.keep)] for batch, head in heads]
    groups += [[Delete(then_key(batch))] for batch, _ in heads]
    store.state.commit(groups, durable=False)


def status_of(batch: str, head: Head | None) -> BatchStatus:
    if head is None:
        return BatchStatus(batch, "unknown")
    pending, succeeded, failed, cancelled = head.counts
    counts = sum(head.counts), pending, succeeded, failed, cancelled
    times = time_of(head.created_at), time_of(head.finished_at)
    queues = tuple(head.queues)
    return BatchStatus(batch, head.state, head.then, *counts, head.is_cancelled, *times, queues)


def page(store: JobStore, cursor: str, limit: int) -> tuple[list[BatchStatus], str | None]:
    """The newest first, and the cursor of the next page."""
    listed = store.state.scan(*_INDEX, cursor, limit)
    ids = [name.partition(" ")[2] for name in listed.records]
    heads = map(HEADS.decode, store.state.get([head_key(batch) for batch in ids]))
    return [status_of(*each) for each in zip(ids, heads, strict=True) if each[1]], listed.cursor


def _index_key(batch: str, head: Head) -> Key:
    collection, partition = _INDEX
    return Key(collection, f"{_FAR_FUTURE_MS - int(head.created_at * 1000)} {batch}", partition)


def _keys_of(change: Change) -> Iterator[Key]:
    yield head_key(change.id)
    names = {*change.sent}
    for member, _, sent in change.ends:
        names.add(member.part)
        names.update(sent)
    yield from (part_key(change.id, name) for name in names)


def _read_added(
    store: JobStore, changes: Sequence[Change], records: dict[Key, Record | None]
) -> None:
    """Add to `records` the parts that would be declared along with those which were sent."""
    keys = {
        part_key(change.id, name)
        for change in changes
        for sent in (change.sent, *(sent for _, _, sent in change.ends if sent))
        for name in sent
    }
    while keys:
        parts = [(key.partition, part) for key in keys if (part := PARTS.decode(records[key]))]
        keys = {part_key(batch, name) for batch, part in parts for name in part.added}
        if unread := list(keys.difference(records)):
            records.update(zip(unread, store.state.get(unread), strict=True))


def _writes_of(store: JobStore, change: Change, records: Mapping[Key, Record | None]) -> list[Put]:
    batch, now = change.id, store.now()
    change.head = head = HEADS.decode(records[head_key(batch)])
    if head is None or head.expires_at <= now:
        change.head = None
        return []
    parts: dict[str, Part] = {}

    def part_of(name: str, size: int) -> Part:
        if not (part := parts.get(name)):
            part = parts[name] = PARTS.decode(records[part_key(batch, name)]) or Part(bytearray())
        if len(part.outcomes) < size and not part.is_declared:
            part.outcomes += bytes(size - len(part.outcomes))
        return part

    def declare(sent: Mapping[str, int]) -> None:
        waiting = [*sent.items()] if head.state in ("open", "running") else []
        for name, size in waiting:
            if not (part := part_of(name, size)).is_declared:
                waiting += part.added.items()
                part.is_declared, part.added = True, {}
                for outcome in range(len(head.counts)):
                    head.counts[outcome] += part.outcomes.count(outcome)

    declare(change.sent)
    head.queues = sorted(change.queues.union(head.queues))
    for member, state, sent in change.ends:
        part, outcome = part_of(member.part, member.index + 1), _OUTCOMES[state]
        before = part.outcomes[member.index] if member.index < len(part.outcomes) else None
        # A member that failed can still succeed, after a redrive.
        if before == _WAITING or (before == _OUTCOMES["failed"] and state == "succeeded"):
            part.outcomes[member.index] = outcome
            if part.is_declared:
                head.counts[before] -= 1
                head.counts[outcome] += 1
            if sent and part.is_declared:
                declare(sent)
            elif sent:  # It may never count, since the handler that sent it may not succeed.
                part.added.update(sent)
    if change.state and head.state == ("finishing" if change.state == "finished" else "open"):
        head.state = change.state
    head.is_cancelled |= change.cancel and head.state in ("open", "running")
    if head.state == "running" and not head.counts[_WAITING]:
        head.state, head.finished_at = "finishing", now
    ttl = head.expires_at - now
    values = {part_key(batch, name): (PARTS.encode(part), ttl) for name, part in parts.items()}
    values[head_key(batch)] = HEADS.encode(head), store.keep if head.state == "finished" else ttl
    return [Put(key, *value, version_of(records[key])) for key, value in values.items()]
