"""Lists queues, checks that they exist, creates them and purges them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from babelqueue.admin.deleting import delete_waiting
from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import BabelQueueError, TransportError, UnsupportedError
from babelqueue.state.base import Delete
from babelqueue.transports.admin import Resource
from babelqueue.worker.monitoring.records import QueueRecord, queue_key, read_queues, read_workers
from babelqueue.worker.pauses import paused_queues


class QueueGrewError(BabelQueueError):
    """The queue has more messages than the operator agreed to delete. Nothing was deleted."""


class KnownQueue(Struct, frozen=True):
    """A work queue. A dead-letter queue appears only as the `dead_letter_queue` of one."""

    name: str
    dead_letter_queue: str
    is_paused: bool | None
    """None if there is no state store, or it cannot be read."""
    report: QueueRecord | None = None
    """What its latest worker said, if it has had one in the last week."""
    is_remembered: bool = False
    """Whether only the state store names it, so that the broker may no longer have it."""
    longest_wait: float = math.inf
    """Seconds since a worker left it with no message ready, if the broker's own ages need that."""


def known_queues(
    app: BabelQueue, named: Sequence[str] = (), seconds: float = math.inf
) -> list[KnownQueue]:
    """Those named, or else all that the broker, the state store and the app know, by name.

    A state store that cannot be read is left out, so that the broker's queues can still be seen.
    `seconds` limits the broker's search, which the next call takes up again.
    """
    reports, paused = _read_store(app)
    waits = _longest_waits(app, reports) if app.transport.admin.ages_from_creation else {}

    def dead_letter_queue_of(queue: str) -> str:
        own = app.dead_letter_queue_of(queue)
        is_default = own == app.transport.dead_letter_queue(queue)
        return reports[queue].dead_letter_queue if is_default and queue in reports else own

    names = list(dict.fromkeys(named))
    certain = set(names)
    if not named:
        if app.routes or app.routes.catch_all or app.queue != "default":
            certain.update(app.queues_to_consume(None))
        remembered = {*reports, *(paused or ())}
        dead = {dead_letter_queue_of(queue) for queue in (app.queue, *certain, *reports)}
        certain.update(_work_queues_of_broker(app, certain | remembered, dead, seconds))
        names = sorted(certain | remembered) or [app.queue]
        certain.update({*names} - remembered)
    return [
        KnownQueue(
            name,
            dead_letter_queue_of(name),
            None if paused is None else name in paused,
            reports.get(name),
            is_remembered=name not in certain,
            longest_wait=waits.get(name, math.inf),
        )
        for name in names
    ]


def existing_queues(
    app: BabelQueue, named: Sequence[str] = (), seconds: float = math.inf
) -> list[KnownQueue]:
    """`known_queues`, without those that were deleted after their workers had reported them."""
    known = known_queues(app, named, seconds)
    found = [it for it in known if not it.is_remembered or exists(app, it.name) is not False]
    return found or known_queues(app, [app.queue])


def may_be_others(app: BabelQueue, known: Sequence[KnownQueue]) -> bool:
    """Whether neither the state store nor the broker could list the queues."""
    browser, has_store = app.transport.browser, known[0].is_paused is not None
    return not (has_store or (browser and browser.queues(0).is_complete))


def forget_queue(app: BabelQueue, queue: str) -> bool:
    """Drop what its workers reported, so that none is expected. False if none had reported."""
    store, key = app.features.state("forgetting a queue"), queue_key(check_queue_name(queue))
    return store.update(key, lambda record: Delete(key) if record else None).applied


def _read_store(app: BabelQueue) -> tuple[dict[str, QueueRecord], frozenset[str] | None]:
    with suppress(TransportError):
        if store := app.features.optional_state():
            return read_queues(store), paused_queues(store)
    return {}, None


def _longest_waits(app: BabelQueue, reports: dict[str, QueueRecord]) -> dict[str, float]:
    times = [(queue, report.drained_at) for queue, report in reports.items()]
    with suppress(TransportError):
        if times and (store := app.features.optional_state()):
            times += [each for it in read_workers(store).values() for each in it.drained_at.items()]
            now = store.now()
            # In order, so that each queue is left with its latest.
            return {queue: max(now - at, 0) for queue, at in sorted(times) if at}
    return {}


def _work_queues_of_broker(
    app: BabelQueue, work: set[str], dead: set[str], seconds: float
) -> Iterator[str]:
    """`work` and `dead` are the names whose kinds are known already."""
    browser, storage = app.transport.browser, app.transport.storage
    if not browser:
        return
    consumed = [worker.queue for worker in storage.workers()] if storage else []
    suffix = app.transport.dead_letter_queue("")
    for name in {*browser.queues(seconds).names, *consumed}:
        if name in work:
            yield name
        elif name not in dead:
            yield name.removesuffix(suffix) or name


def exists(app: BabelQueue, queue: str) -> bool | None:
    """None on a broker that cannot tell an empty queue from a missing one."""
    try:
        resources = setup(app, queue, dry_run=True)
    except TransportError as error:
        # The transport's message begins with "could not create", but this was only a lookup.
        cause, broker = str(error).split(": ", 1)[-1], app.transport.traits.name
        raise TransportError(f"could not look up {queue!r} on {broker}: {cause}") from None
    return resources[0].existed if resources else None


def require_queue(app: BabelQueue, queue: str) -> None:
    if exists(app, queue) is False:
        raise TransportError(
            f"{app.transport.traits.name} has no queue {queue!r}; "
            "check the name, or create it with 'babelqueue setup'"
        )


def setup(app: BabelQueue, queue: str, *, dry_run: bool = False) -> list[Resource]:
    """Create whatever the queue and its dead-letter queue lack. Safe to run again."""
    return app.transport.admin.setup(queue, app.dead_letter_queue_of(queue), dry_run=dry_run)


def setup_script(app: BabelQueue) -> str:
    """The SQL that sets up a new database, for an operator to review and run."""
    if (script := app.transport.admin.setup_script()) is None:
        raise UnsupportedError(
            f"{app.transport.traits.name} is not set up with SQL; 'setup --dry-run' lists its needs"
        )
    return script


def count_waiting(app: BabelQueue, queue: str) -> int:
    """The ready and delayed messages, which is what `purge` would delete."""
    require_queue(app, queue)
    counts = app.transport.admin.count(queue)
    return (counts.ready or 0) + (counts.delayed or 0)


def purge(app: BabelQueue, queue: str, *, at_most: int | None = None) -> int:
    """Delete the waiting messages, unless there are more than `at_most`. Returns how many."""
    waiting = count_waiting(app, queue)
    if at_most is not None and waiting > at_most:
        raise QueueGrewError(f"{queue!r} has {waiting:,} messages by now, so nothing was deleted")
    return delete_waiting(app, queue, waiting)
