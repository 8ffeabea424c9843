"""Publishes a batch's `then` message, with the same bytes however often that is repeated."""

from typing import Any
from uuid import NAMESPACE_URL, uuid5

import msgspec
from msgspec import Struct

from babelqueue.envelope.extensions import with_extensions
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.records import Change
from babelqueue.jobs.store import JobStore
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Publication, Publisher
from babelqueue.state.codec import Codec


class _Body(Struct):
    data: dict[str, msgspec.Raw]
    meta: dict[str, Any]


class Then(Struct, array_like=True):
    """The message as it was checked and encoded when the batch began."""

    urn: str
    queue: str
    trace_id: str
    headers: dict[str, str]
    body: bytes


THENS = Codec(Then)
_OWN_META = ("id", "queue", "lang", "schema_version", "created_at", "subscriber")


def finish(store: JobStore, publisher: Publisher, change: Change) -> None:
    """For a change that found its batch "finishing"."""
    assert change.head
    (record,) = store.state.get([records.then_key(change.id)])
    if change.head.then and (then := THENS.decode(record)):
        status = records.status_of(change.id, change.head)
        counts = {name: getattr(status, name) for name in ("succeeded", "failed", "cancelled")}
        body = msgspec.json.decode(then.body, type=_Body)
        extra = {name: value for name, value in body.meta.items() if name not in _OWN_META}
        options: PublishOptions = {
            "queue": then.queue,
            "trace_id": then.trace_id,
            "headers": then.headers,
            "meta": with_extensions(extra, ended_batch={"id": change.id, **counts}),
        }
        publication = Publication(publisher, then.urn, options)
        publication.identity = str(uuid5(NAMESPACE_URL, change.id)), change.head.finished_at
        publication.options = None  # It does not wait for room in a full queue.
        publisher.send(publication.messages_as_given(body.data))
    finished = Change(change.id, state="finished")
    records.apply(store, [finished])
    records.retire(store, [finished])
