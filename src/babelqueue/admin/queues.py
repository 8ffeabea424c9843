"""Lists queues, checks that they exist, creates them and purges them."""

from collections.abc import Sequence

from babelqueue.app import BabelQueue
from babelqueue.core.features import Feature
from babelqueue.exceptions import BabelQueueError, TransportError, UnsupportedError
from babelqueue.transports.admin import Resource


class QueueGrewError(BabelQueueError):
    """The queue has more messages than the operator agreed to delete. Nothing was deleted."""


def can_browse(app: BabelQueue) -> bool:
    """Whether `app.storage` can list the broker's queues, workers and messages in any state."""
    return Feature.BROWSING in app.transport.traits.features


def queue_names(app: BabelQueue, named: Sequence[str] = ()) -> list[str]:
    """Those named, or else every work queue that the broker can list, or else the app's own."""
    if named or not can_browse(app):
        return list(dict.fromkeys(named)) or [app.queue]
    names = {*app.storage.queues(), *(worker.queue for worker in app.storage.workers())}
    suffix = app.transport.dead_letter_queue("")
    work_queues = {name.removesuffix(suffix) or name for name in names}
    return sorted(work_queues - {app.dead_letter_queue_of(app.queue)}) or [app.queue]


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
    return app.transport.admin.purge(queue)
