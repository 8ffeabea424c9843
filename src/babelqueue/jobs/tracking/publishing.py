"""Records jobs as queued, with their messages or after them: a failed publish leaves nothing."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from babelqueue.core.messages import Outgoing
from babelqueue.envelope.reading import Envelope, read
from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, job_key, ttl_of, warn_unrecorded
from babelqueue.state.base import Entry, Key, Put, Record, SqlWriting, version_of
from babelqueue.transports.direct import Statement, Work


def record_queued(store: JobStore, messages: Sequence[Outgoing], has_subscribers: bool) -> None:
    """Never raises, since the caller would then publish the messages again."""
    try:
        decide = partial(_queued, store.keep, store.now)
        store.update(_entries(messages, has_subscribers), decide, durable=False)
    except BabelQueueError as error:
        warn_unrecorded("their status is unknown until they run", error)


def record_in_transaction(
    store: JobStore, sql: SqlWriting, messages: Sequence[Outgoing], has_subscribers: bool
) -> Work[None]:
    """Only on the caller's connection, since one of ours could wait for the caller's locks."""
    has_ttl = any(each.options and each.options.ttl for each in messages)
    try:
        now = (yield store.now) if has_ttl else 0.0
    except BabelQueueError as error:
        warn_unrecorded("their status is unknown until they run", error)
        return
    for statement in sql.sql_to_prepare():
        yield Statement(*statement, returns_rows=False)
    entries = _entries(messages, has_subscribers)
    for entry in entries:
        if entry.value.options and entry.value.options.own_id:  # An earlier job may have had it.
            for value, version in (yield Statement(*sql.sql_to_get(entry.key))):
                entry.record = Record(bytes(value), bytes(version))
    if puts := [put for entry in entries if (put := _queued(store.keep, lambda: now, entry))]:
        for statement in sql.sql_to_put(puts):
            yield Statement(*statement, returns_rows=False)


def _entries(messages: Sequence[Outgoing], has_subscribers: bool) -> list[Entry[Outgoing]]:
    return [
        Entry(_key_in_body(each) if has_subscribers else job_key(each.summary.id), each)
        for each in messages
    ]


def _queued(keep: float, store_time: Callable[[], float], entry: Entry[Outgoing]) -> Put | None:
    message, summary = entry.value, entry.value.summary
    job = JobRecord("queued", summary.created_at or 0, summary.urn, message.queue)
    if (found := RECORDS.decode(entry.record)) and found.created_at >= job.created_at:
        return None  # A worker or `cancel` has written the record already.
    ttl = keep
    if message.delay:
        job.due_at = (now := time.time()) + message.delay
        ttl = ttl_of(job, keep, now)
    if message.options and message.options.ttl:
        job.expires_at = store_time() + message.options.ttl
    return Put(entry.key, RECORDS.encode(job), ttl, version_of(entry.record))


def reviving(store: JobStore, messages: Sequence[Outgoing]) -> Callable[[Sequence[Outgoing]], None]:
    """Call this before a redrive, and its result with the messages that were sent.

    The records are read first, so that a job which has since failed again is not set to queued.
    """
    entries = [Entry(_key_in_body(each), each) for each in messages if each.summary.id]
    try:
        store.read(entries)
    except BabelQueueError:
        entries = []  # A worker revives each one when it runs it. Most redrives have none.
    return partial(_revive, store, [each for each in entries if each.record])


def _revive(store: JobStore, entries: list[Entry[Outgoing]], sent: Sequence[Outgoing]) -> None:
    were_sent = set(map(id, sent))
    writes = []
    for entry in entries:
        job, summary = RECORDS.decode(entry.record), entry.value.summary
        is_same = job and job.created_at == (summary.created_at or 0)
        if job and is_same and job.state == "failed" and id(entry.value) in were_sent:
            revived = JobRecord("queued", job.created_at, job.urn, entry.value.queue, 0, job.holder)
            value = RECORDS.encode(revived)
            writes.append([Put(entry.key, value, store.keep, version_of(entry.record))])
    try:
        store.state.commit(writes, durable=False)
    except BabelQueueError as error:
        warn_unrecorded("their status stays failed until they run", error)


def _key_in_body(message: Outgoing) -> Key:
    envelope = read(message.body, True) if b'"subscriber"' in message.body else None
    subscriber = envelope.meta.get("subscriber") if isinstance(envelope, Envelope) else None
    return job_key(message.summary.id, subscriber)
