"""Turns a message into a row's text, and a row back into the messages to send."""

import time
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from babelqueue.codec import UNNAMED_QUEUE
from babelqueue.core.cleartext import digest
from babelqueue.core.messages import EnqueueOptions, JobOptions, Outgoing
from babelqueue.envelope.members import Member, join, split
from babelqueue.envelope.subclasses import as_base
from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import to_bytes
from babelqueue.exceptions import InvalidPayloadError
from babelqueue.outbox.store import OutboxRecord
from babelqueue.publishing.publisher import Publisher

_ALREADY_EXPIRED = 1e-6
"""The ttl of a message that expired in the outbox, so that its queue counts it as expired."""


class _Options(Struct, omit_defaults=True):
    """What a publish carries beside its queue and its body. Stored as JSON."""

    saved_at: float
    headers: dict[str, str] = {}
    key: bytes | None = None
    delay: float = 0.0
    enqueue: EnqueueOptions | None = field(default=None, name="placement")
    is_announced: bool = False
    """The app's middleware heard of it when it was saved, so a relay must not tell it again."""
    track: bool | None = None
    """A `debounce_key` is not kept: a row that is sent late must not supersede a newer message."""


class Announced(Outgoing, gc=False):
    """The message of a row whose `is_announced` is set."""


def options_of(message: Outgoing, now: float, *, is_announced: bool = False) -> str:
    headers = dict(message.headers)
    options = _Options(now, headers, message.key, message.delay, message.options, is_announced)
    options.track = message.job_options.track if message.job_options else None
    return msgspec.json.encode(options, enc_hook=as_base).decode()


def marked_if_tracked(publisher: Publisher, messages: Sequence[Outgoing]) -> Sequence[Outgoing]:
    """A relay may not have the handlers, so each row must say whether its job is tracked."""
    if not (tracking := publisher.tracking):
        return messages
    tracked = JobOptions(track=True)
    return [replace(m, job_options=tracked) if tracking.is_tracked(m) else m for m in messages]


def key_digest(message: Outgoing) -> str | None:
    """A hash of the queue and the key, to find the rows that must stay in order."""
    return None if message.key is None else digest(f"{message.queue}\n{message.key.hex()}")


def messages_of(record: OutboxRecord, publisher: Publisher | None) -> list[Outgoing]:
    """A row with options was routed when it was published. A bare envelope is routed now."""
    body = to_bytes(record.body)
    if record.options:
        return [_restored(record.queue, body, record.options)]
    queue, summary = record.queue, summarize(body)
    if publisher is None:
        return [Outgoing(queue, body, summary)]
    if queue is UNNAMED_QUEUE and queue != publisher.queue:
        queue = publisher.queue
        body = _with_meta(body, {"queue": queue})
    if queue not in publisher.fan_out:
        return [Outgoing(queue, body, summary)]
    return [
        Outgoing(own, _with_meta(body, {"queue": own, "subscriber": name}), summary)
        for name, own in publisher.fan_out[queue].items()
    ]


def _restored(queue: str, body: bytes, written: str) -> Outgoing:
    """The time in the outbox counts towards its delay and its ttl."""
    try:
        options = msgspec.json.decode(written, type=_Options)
    except msgspec.DecodeError as error:
        raise InvalidPayloadError(f"the row's options cannot be read: {error}") from None
    age = max(0.0, time.time() - options.saved_at)
    if enqueue := options.enqueue:
        ttl = enqueue.ttl and max(enqueue.ttl - age, _ALREADY_EXPIRED)
        # A relay does not wait for room, which would hold up the rows for other queues.
        enqueue = replace(enqueue, ttl=ttl, timeout=0.0)
    delay = max(0.0, options.delay - age)
    kind = Announced if options.is_announced else Outgoing
    job = None if options.track is None else JobOptions(options.track)
    return kind(queue, body, summarize(body), options.headers, options.key, delay, enqueue, job)


def _with_meta(body: bytes, changes: Mapping[str, str]) -> bytes:
    """Change these members of `meta`. Every other member keeps its bytes."""
    try:
        members = split(body.decode())
        for member in members:
            if member.name == "meta":
                meta = {each.name: each for each in split(member.written_value)}
                for name, value in changes.items():
                    meta[name] = Member(name, f'"{name}"', msgspec.json.encode(value).decode())
                member.written_value = join(meta.values())
    except (ValueError, RecursionError):
        return body  # It is no envelope, and the worker will say so.
    return join(members).encode()
