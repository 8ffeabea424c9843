"""From a declared schedule to its definition, and from that to the messages of a run."""

import json
from copy import copy
from typing import Any, cast
from uuid import NAMESPACE_URL, uuid5

import msgspec

from babelqueue.core.cleartext import digest
from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import Chain
from babelqueue.core.routes import Routes
from babelqueue.envelope import writing
from babelqueue.envelope.extensions import with_extensions
from babelqueue.exceptions import seconds
from babelqueue.jobs.schedules.declaration import Schedule, naming
from babelqueue.jobs.schedules.hooks import chain_for
from babelqueue.jobs.schedules.records import Definition
from babelqueue.publishing.options import PublishOptions, key_bytes
from babelqueue.publishing.publisher import Publication, Publisher

_members_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def define(schedule: Schedule, publisher: Publisher, routes: Routes, schemas: Any) -> Definition:
    """Refuses whatever `publish` would. Call it once the handlers are registered."""
    given, urn, route = schedule.options, schedule.urn, routes.get(schedule.urn)
    with naming(schedule.name):
        queue = Publication(publisher, urn, cast(PublishOptions, given)).queue
        key, ttl, track = given.get("key"), given.get("ttl"), given.get("track")
        meta = with_extensions(given.get("meta"), schedule=schedule.name)
        options = {
            "key": None if key is None else key_bytes(key),
            "headers": dict(given.get("headers") or {}) or None,
            "meta": writing.serialise(meta).decode(),
            "priority": given.get("priority"),
            "ttl": None if ttl is None else seconds("ttl", ttl),
            "track": bool(route and route.is_tracked) if track is None else track,
        }
        subscribers = list(publisher.fan_out.get(queue, ()))
        definition = Definition(
            schedule.name, queue, urn, schedule.data, schedule.rules, options, subscribers
        )
        # Only the schemas see this trial, since hooks and tracing would take it for a publish.
        trial = copy(publisher)
        trial.middlewares = Chain()
        if schemas:
            trial.middlewares.add(schemas)
        messages_of(definition, trial, id_of(definition, 0), 0, 0)
    # Each process encrypts a payload differently, so ciphertext would make equal schedules differ.
    data = json.loads(schedule.data)
    content = schemas.in_the_clear(urn, data) if schemas else data
    rest = msgspec.msgpack.encode((urn, schedule.rules, options, subscribers), order="sorted")
    definition.digest = digest(rest.hex() + json.dumps(content, sort_keys=True))[:32]
    return definition


def id_of(definition: Definition, tick: int) -> str:
    return str(uuid5(NAMESPACE_URL, f"{definition.name}\n{definition.queue}\n{tick}"))


def messages_of(
    definition: Definition, publisher: Publisher, message_id: str, tick: int, created_at: int
) -> list[Outgoing]:
    """The same arguments give the same bytes, so that a tracked job can skip a repeat."""
    queue, options = definition.queue, dict(definition.options)
    options["meta"] = with_extensions(json.loads(options["meta"]), scheduled_at=tick)
    if not definition.rules.overlap:  # Its record says whether it has finished.
        options["track"], options["meta"] = True, with_extensions(options["meta"], track=True)
    options |= {"queue": queue, "trace_id": str(uuid5(NAMESPACE_URL, message_id))}
    publisher = copy(publisher)
    publisher.max_pending = None  # A full queue must not hold up the other schedules.
    if publisher.middlewares.publishing:
        publisher.middlewares = chain_for(definition, publisher.middlewares)
    queue_of = publisher.transport.subscriber_queue
    copies = {name: queue_of(queue, name) for name in definition.subscribers}
    publisher.fan_out = {queue: copies} if copies else {}
    publication = Publication(publisher, definition.urn, cast(PublishOptions, options))
    # Half a millisecond more, since it is rounded down after a multiplication.
    publication.identity = message_id, (created_at + 0.5) / 1000
    return publication.messages(_members_of(definition.data))
