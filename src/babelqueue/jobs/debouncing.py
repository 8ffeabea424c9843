"""Of the messages that share a `debounce_key`, only the newest runs.

Once the broker has confirmed a message, its publisher records it as the newest for its key, and
marks the one before it as superseded. A worker skips only marked messages. Any failure, or any
doubt about the order, leaves a message unmarked, so that it runs.
"""

import logging
import time
from collections.abc import Sequence

from msgspec import Struct

from babelqueue.core.cleartext import digest
from babelqueue.core.limits import ConcurrencyLimit
from babelqueue.core.messages import Outgoing
from babelqueue.exceptions import BabelQueueError
from babelqueue.jobs.runs import Run
from babelqueue.jobs.store import JobStore
from babelqueue.state.base import MAX_TTL, Entry, Key, Put, version_of
from babelqueue.state.codec import Codec

log = logging.getLogger("babelqueue.jobs")

ONE_AT_A_TIME = ConcurrencyLimit(1, name="debounce")
"""So that a message which is published while its job runs, runs afterwards."""
_KEEP = 24 * 3600


class Newest(Struct, array_like=True):
    """Add new fields at the end, with defaults."""

    name: str
    """Of the record that would mark it as superseded."""
    created_at: int


NEWEST = Codec(Newest)


def superseded_key(queue: str, message_id: str, created_at: int | None) -> Key:
    return Key("superseded", digest(f"{queue}\0{message_id}\0{created_at or 0}")[:32])


def supersede_earlier(store: JobStore, messages: Sequence[Outgoing]) -> None:
    """Never raises, since the caller would then publish the messages again."""
    newest: dict[Key, Entry[Outgoing]] = {}
    earlier: list[tuple[str, Outgoing]] = []
    """The name of each superseded message, with a message of its key."""
    for message in messages:
        assert message.job_options
        names = message.queue, message.summary.urn, message.job_options.debounce_key or ""
        key = Key("debounce", digest("\0".join(names))[:32])
        if key in newest:
            earlier.append((_name_of(newest[key].value), message))
        newest[key] = Entry(key, message)
    replaced: dict[Key, str] = {}

    def swap(entry: Entry[Outgoing]) -> Put:
        ours = Newest(_name_of(entry.value), entry.value.summary.created_at or 0)
        found = NEWEST.decode(entry.record)
        # If this publisher was slow, its job may have run before the other's update was made.
        replaced[entry.key] = found.name if found and found.created_at <= ours.created_at else ""
        return Put(entry.key, NEWEST.encode(ours), _ttl_of(entry.value), version_of(entry.record))

    try:
        store.update(list(newest.values()), swap, durable=False)
        earlier += [(name, newest[key].value) for key, name in replaced.items() if name]
        alive = {_name_of(entry.value) for entry in newest.values()}
        marks = [
            [Put(Key("superseded", name), b"", _ttl_of(message))]
            for name, message in earlier
            if name not in alive
        ]
        store.state.commit(marks, durable=False)
    except BabelQueueError as error:
        log.warning("a message was published, but the one before it will run too: %s", error)


def skip_superseded(store: JobStore, runs: Sequence[Run]) -> None:
    if not (keyed := {run: run.superseded_key for run in runs if run.superseded_key}):
        return
    at = time.monotonic()
    for run, mark in zip(keyed, store.state.get(list(keyed.values())), strict=True):
        if mark and not run.skip:
            run.skip = "cancelled", "a newer message has its debounce_key"
        run.superseded_read_at = at


def _name_of(message: Outgoing) -> str:
    return superseded_key(message.queue, message.summary.id, message.summary.created_at).name


def _ttl_of(message: Outgoing) -> float:
    return min(message.delay + _KEEP, MAX_TTL)
