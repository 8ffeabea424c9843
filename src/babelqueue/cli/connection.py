"""Opens the broker for a command, and finds out which queues it has."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import output
from babelqueue.exceptions import TransportError, UnsupportedError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.transports.storage import Storage


def connect(url: str, *, create: bool = False, **app_options: Any) -> "BabelQueue":
    """Without `create`, a mistyped path is an error and not a new, empty queue."""
    from babelqueue import BabelQueue
    from babelqueue.backends.sqlite.options import Options

    app = BabelQueue(url, **app_options)
    if storage_of(app):
        path = Options(url).database().path
        if path is None:
            raise click.UsageError("memory:// would lose its messages on exit; use sqlite:///FILE")
        if not create and not os.path.exists(path):
            raise TransportError(f"there is no queue file {path}; name the broker with --url")
    return app


def storage_of(app: "BabelQueue") -> "Storage | None":
    try:
        return app.storage
    except UnsupportedError:
        return None


def need_storage(app: "BabelQueue", what: str) -> "Storage":
    if storage := storage_of(app):
        return storage
    raise UnsupportedError(f"{what} is for the embedded queue, not {app.transport.traits.name}")


def exists(app: "BabelQueue", queue: str) -> bool | None:
    """None on a broker where a queue is nothing but its messages."""
    try:
        resources = app.transport.admin.setup(queue, app.dead_letter_queue_of(queue), dry_run=True)
    except TransportError as error:
        # Its own first words speak of creating, which nobody asked for.
        cause, broker = str(error).split(": ", 1)[-1], app.transport.traits.name
        raise TransportError(f"could not look up {queue!r} on {broker}: {cause}") from None
    return resources[0].existed if resources else None


def need_queue(app: "BabelQueue", queue: str) -> None:
    if exists(app, queue) is False:
        raise TransportError(
            f"{app.transport.traits.name} has no queue {queue!r}; "
            "check the name, or create it with 'babelqueue setup'"
        )


def warn_of(risks: Sequence[str]) -> None:
    for risk in risks:
        output.note(f"Warning: {risk}")


def chosen_queues(app: "BabelQueue", named: Sequence[str]) -> list[str]:
    """Those named, or else every work queue that the broker can list."""
    storage = storage_of(app)
    if named or not storage:
        return list(dict.fromkeys(named)) or [app.queue]
    names = {*storage.queues(), *(worker.queue for worker in storage.workers())}
    suffix = app.transport.dead_letter_queue("")
    work_queues = {name.removesuffix(suffix) or name for name in names}
    return sorted(work_queues - {app.dead_letter_queue_of(app.queue)}) or [app.queue]
