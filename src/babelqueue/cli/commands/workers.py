"""`babelqueue workers`."""

from typing import TYPE_CHECKING, Any

import click

from babelqueue.admin.text import duration
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect

if TYPE_CHECKING:
    from babelqueue.admin.workers import Worker


@click.command()
@options.url_option
@options.state_option
@click.option("--queue", metavar="NAME", help="Only the workers of this queue.")
@options.json_option
def workers(queue: str | None, as_json: bool, **broker: Any) -> None:
    """List the workers, and the jobs that they are running.

    Each reports every five seconds. One that has been silent for 30 is stale, and after ten
    minutes it is forgotten. Other SDKs' workers do not report.

    \b
    Example:
      babelqueue workers --queue orders
    """
    from babelqueue.admin.workers import list_workers

    with connect(**broker, needs_state="listing workers") as app:
        listed = list_workers(app, queue)
        now = app.features.state("listing workers").now()
    if as_json:
        output.show_json([_fields_of(worker) for worker in listed])
        return
    headings = ["Worker", "State", "Queues", "Busy", "Memory", "Version", "Up", "Seen"]
    rows = (_row_of(worker, now) for worker in listed)
    output.show_rows(headings, rows, folding=["Queues"], none="No workers")
    running = [
        (worker.name, job.queue, (job.urn, "cyan"), job.id, _time_of(worker, job.started_at, now))
        for worker in listed
        for job in worker.running
        if queue in (None, job.queue)
    ]
    if running:
        output.say("")
        headings = ["Worker", "Queue", "Running", "Id", "For"]
        output.show_rows(headings, running, folding=["Queue", "Running"], none="")


def _row_of(worker: "Worker", now: float) -> list[output.Cell]:
    return [
        (worker.name, "cyan"),
        ("alive", "green") if worker.is_alive else ("stale", "red"),
        ", ".join(worker.queues),
        None if worker.busy is None else f"{worker.busy}/{worker.concurrency}",
        None if worker.memory is None else f"{worker.memory / 1e6:,.0f} MB",
        worker.version,
        _time_of(worker, worker.started_at, now),
        f"{duration(now - worker.seen_at)} ago",
    ]


def _time_of(worker: "Worker", since: float, now: float) -> str | None:
    """A stale worker's times stop at its last heartbeat."""
    return duration((now if worker.is_alive else worker.seen_at) - since)


def _fields_of(worker: "Worker") -> dict[str, Any]:
    from msgspec.structs import asdict

    fields = asdict(worker)
    fields["alive"] = fields.pop("is_alive")
    return fields | {
        "started_at": int(worker.started_at * 1000),
        "seen_at": int(worker.seen_at * 1000),
        "running": [
            asdict(job) | {"started_at": int(job.started_at * 1000)} for job in worker.running
        ],
    }
