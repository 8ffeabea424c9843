"""The schedules that workers have stored: their last and next runs, and running one now."""

from msgspec import Struct

from babelqueue.app import BabelQueue
from babelqueue.envelope.ids import new_id
from babelqueue.exceptions import BabelQueueError, ConfigurationError, ScheduleNotFoundError
from babelqueue.jobs.schedules import records
from babelqueue.jobs.schedules.messages import messages_of
from babelqueue.jobs.schedules.records import CURSORS, DEFINITIONS, Cursor, Definition
from babelqueue.jobs.schedules.timing import NEVER
from babelqueue.jobs.tracking.records import warn_unrecorded
from babelqueue.state.base import Put, Record, StateStore


class ScheduleInfo(Struct, frozen=True, kw_only=True):
    """Times are Unix milliseconds. A schedule is identified by its name and its queue."""

    name: str
    queue: str
    urn: str
    cron: str | None
    tz: str | None
    every: float | None
    """In seconds."""
    missed: str
    overlap: bool
    last_at: int | None
    """When the latest run that was published was due, or was asked for."""
    last_id: str | None
    next_at: int | None
    """It is in the past if no worker is there to publish it."""
    is_active: bool
    """Whether a running worker has it."""
    seen_at: int
    """When a worker last had it."""


def list_schedules(app: BabelQueue) -> list[ScheduleInfo]:
    """By name. One that no worker has had for 35 days is gone."""
    state = app.features.state("listing schedules")
    now = state.now() * 1000
    return [_info_of(definition, cursor, now) for definition, cursor in _stored(state)]


def run_schedule(app: BabelQueue, name: str, queue: str | None = None) -> str:
    """Publish its message now, and return the id. Its ticks go on as before.

    `queue` is needed only if schedules on several queues have this name.
    """
    store = app.features.require("running a schedule").store
    found = [it for it, _ in _stored(store.state) if it.name == name and queue in (None, it.queue)]
    if not found:
        where = "" if queue is None else f" on {queue!r}"
        raise ScheduleNotFoundError(
            f"there is no schedule {name!r}{where}; it is known once a worker that has it starts"
        )
    if len(found) > 1:
        queues = ", ".join(repr(each.queue) for each in found)
        raise ConfigurationError(f"the queues {queues} each have a schedule {name!r}; name one")
    run_id, now, key = new_id(), int(store.now() * 1000), records.cursor_key(found[0])
    app.publisher.send_now(messages_of(found[0], app.publisher, run_id, now, now))

    def note_run(record: Record | None) -> Put | None:
        if not (cursor := CURSORS.decode(record)):
            return None
        cursor.manual_id, cursor.manual_at = run_id, now
        ttl = max(records.TTL - max(now - cursor.seen_at, 0) / 1000, 1)
        return Put(key, CURSORS.encode(cursor), ttl)

    try:
        store.state.update(key, note_run)
    except BabelQueueError as error:  # Raising would have the operator run it again.
        warn_unrecorded("the schedule will not show this run", error)
    return run_id


def _stored(state: StateStore) -> list[tuple[Definition, Cursor]]:
    cursors = dict(state.scan_all(records.CURSORS_IN, records.PARTITION))
    return [
        (definition, cursor)
        for name, record in state.scan_all(records.DEFINITIONS_IN, records.PARTITION)
        if (definition := DEFINITIONS.decode(record))
        and (cursor := CURSORS.decode(cursors.get(name)))
    ]


def _info_of(definition: Definition, cursor: Cursor, now: float) -> ScheduleInfo:
    rules, timing = definition.rules, definition.rules.timing
    last_at, last_id = max((cursor.last_tick, cursor.last_id), (cursor.manual_at, cursor.manual_id))
    next_at = min([cursor.next_at, *(claim.tick for claim in cursor.claims)])
    return ScheduleInfo(
        name=definition.name,
        queue=definition.queue,
        urn=definition.urn,
        cron=timing.cron or None,
        tz=timing.tz or None,
        every=timing.every / 1000 or None,
        missed=rules.missed,
        overlap=rules.overlap,
        last_at=last_at or None,
        last_id=last_id or None,
        next_at=None if next_at == NEVER else next_at,
        is_active=now - cursor.seen_at < records.HELD_FOR,
        seen_at=cursor.seen_at,
    )
