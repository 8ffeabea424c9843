"""Lets workers finish a batch whose end no member's message would lead them to.

A worker keeps the last member's message until `then` is published. A producer at the end of its
block has no such message, nor has an operator who deletes members, nor a member that has been
acknowledged early. So each stores a *handover*: a change to the batch, which a worker makes if the
handover is still there when it is due.
"""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from babelqueue.envelope.extensions import extensions_of
from babelqueue.envelope.ids import new_id
from babelqueue.envelope.reading import Envelope, read
from babelqueue.jobs.batches import HANDOVERS_IN, records
from babelqueue.jobs.batches.finishing import finish
from babelqueue.jobs.batches.records import HEADS, Change, head_key
from babelqueue.jobs.runs import Member, Run
from babelqueue.jobs.store import JobStore
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.base import Delete, Key, Put, Record
from babelqueue.state.codec import Codec

log = logging.getLogger("babelqueue.jobs")

TAKE_OVER_AFTER = 60.0
"""Longer than a publish can take, so that `then` is repeated only after a fault."""
_KEEP = 30 * 24 * 3600.0


class Handover(Struct, array_like=True):
    """Add new fields at the end, with defaults."""

    batch: str
    due_at: float
    sent: dict[str, int] | None = None
    """From a producer whose block has ended: the size of each part that it has yet to declare."""
    queues: list[str] = []
    failed: Member | None = None
    """A running member whose message is gone. Its worker keeps putting off `due_at`."""


HANDOVERS = Codec(Handover)


def end_block(store: JobStore, publisher: Publisher, change: Change) -> None:
    """Apply a producer's last change, and publish `then` if no member is left."""
    due_at = store.now() + TAKE_OVER_AFTER
    key = _store(store, Handover(change.id, due_at, dict(change.sent), sorted(change.queues)))
    _apply(store, publisher, change, key)


def take_over(
    store: JobStore,
    publisher: Publisher,
    found: Iterable[tuple[str, Record]],
    queues: Collection[str],
) -> None:
    """Carry out those of the stored handovers that are due, for a worker of these queues."""
    for name, record in found:
        if not (handover := HANDOVERS.decode(record)) or handover.due_at > store.now():
            continue
        head = HEADS.decode(store.state.get([head_key(handover.batch)])[0])
        # Apps on other brokers may share the store, and must not publish this `then`.
        if head and head.then and {*head.queues, *handover.queues}.isdisjoint(queues):
            continue
        key, handover.due_at = _key(name), store.now() + TAKE_OVER_AFTER
        claim = Put(key, HANDOVERS.encode(handover), _KEEP, record.version)
        if not store.state.commit([[claim]])[0].applied:
            continue
        change = Change(handover.batch, sent=handover.sent or {}, queues=set(handover.queues))
        change.state = None if handover.sent is None else "running"
        change.ends = [(handover.failed, "failed", {})] if handover.failed else []
        try:
            _apply(store, publisher, change, key)
        except Exception as error:
            log.error("the end of batch %r could not be published yet: %s", change.id, error)


def hand_over_acknowledged(store: JobStore, running: Sequence[Run]) -> None:
    """So that a member which will not be delivered again counts as failed if its worker dies."""
    at = time.monotonic()
    due = [
        (run, run.member)
        for run in running
        if run.member and (call := run.call) and call.is_settled and run.hand_over_at <= at
    ]
    if not due:
        return
    puts = []
    for run, member in due:
        handover = Handover(member.batch, store.now() + TAKE_OVER_AFTER, None, [run.queue], member)
        puts.append([Put(_key(str(run.holder)), HANDOVERS.encode(handover), _KEEP)])
    store.state.commit(puts)
    for run, _ in due:
        run.hand_over_at = at + TAKE_OVER_AFTER / 6


def withdraw_handovers(store: JobStore, counted: Sequence[Run]) -> None:
    if deletes := [[Delete(_key(str(run.holder)))] for run in counted if run.hand_over_at]:
        store.state.commit(deletes, durable=False)


def members_among(bodies: Iterable[bytes]) -> list[Member]:
    envelopes = [read(body, True) for body in bodies if b'"batch"' in body]
    metas = [each.meta for each in envelopes if isinstance(each, Envelope)]
    return [member for meta in metas if (member := records.member_in(extensions_of(meta)))]


def count_deleted(store: JobStore, members: Sequence[Member]) -> None:
    """Count them as cancelled. Call it before the deletion: workers skip any that survive that.

    `then` is left to a worker, since an operator's app lacks the subscribers and the middleware.
    """
    changes = {member.batch: Change(member.batch) for member in members}
    for member in members:
        changes[member.batch].ends.append((member, "cancelled", {}))
    for change in changes.values():
        key = _store(store, Handover(change.id, store.now() + TAKE_OVER_AFTER))
        records.apply(store, [change])
        if change.head and change.head.state == "finishing":
            _store(store, Handover(change.id, 0), key)
        else:
            store.state.commit([[Delete(key)]], durable=False)


def _apply(store: JobStore, publisher: Publisher, change: Change, handover: Key) -> None:
    records.apply(store, [change])
    if change.head and change.head.state == "finishing":
        finish(store, publisher, change)
    store.state.commit([[Delete(handover)]], durable=False)


def _store(store: JobStore, handover: Handover, key: Key | None = None) -> Key:
    key = key or _key(new_id())
    store.state.commit([[Put(key, HANDOVERS.encode(handover), _KEEP)]])
    return key


def _key(name: str) -> Key:
    collection, partition = HANDOVERS_IN
    return Key(collection, name, partition)
