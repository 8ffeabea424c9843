"""Publishes a batch's `then` message, with the same bytes however often that is repeated."""

from uuid import NAMESPACE_URL, uuid5

import msgspec
from msgspec import Struct

from babelqueue.envelope.extensions import with_extensions
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.records import Change
from babelqueue.jobs.store import Codec, JobStore
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Publication, Publisher


class Then(Struct, array_like=True):
    urn: str
    queue: str
    trace_id: str
    data: bytes
    """JSON, as it was checked and encoded when the batch began."""


THENS = Codec(Then)
_members_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def finish(store: JobStore, publisher: Publisher, change: Change) -> None:
    """For a change that found its batch "finishing"."""
    assert change.head
    (record,) = store.state.get([records.then_key(change.id)])
    if then := THENS.decode(record):
        status = records.status_of(change.id, change.head)
        counts = {name: getattr(status, name) for name in ("succeeded", "failed", "cancelled")}
        meta = with_extensions(None, ended_batch={"id": change.id, **counts})
        options: PublishOptions = {"queue": then.queue, "trace_id": then.trace_id, "meta": meta}
        publication = Publication(publisher, then.urn, options)
        publication.identity = str(uuid5(NAMESPACE_URL, change.id)), change.head.finished_at
        publication.options = None  # It does not wait for room in a full queue.
        publisher.send(publication.messages(_members_of(then.data)))
    finished = Change(change.id, state="finished")
    records.apply(store, [finished])
    records.retire(store, [finished])
