"""`babelqueue purge`, `maintain` and `backup`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, need_queue, need_storage

if TYPE_CHECKING:
    from babelqueue import BabelQueue

_whole_file = click.option(
    "--queue", metavar="NAME", help="Has no effect: this covers every queue in the file."
)
_MAINTENANCE = {
    "reclaimed": "Lapsed leases reclaimed",
    "expired": "Messages expired",
    "removed_finished": "Finished messages removed",
    "removed_expired": "Expired messages removed",
    "removed_dead": "Dead letters removed",
    "removed_workers": "Stale workers forgotten",
    "removed_retries": "Retry records removed",
    "removed_claims": "Idempotency records removed",
    "freed_bytes": "Bytes freed",
}


@click.command()
@options.one_queue
@options.dry_run_option
@options.yes_option
def purge(url: str, queue: str, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete a queue's waiting messages for good.

    In-flight messages and dead letters stay. So do delayed ones, on a broker that cannot reach
    them.

    \b
    Example:
      babelqueue purge --queue orders --dry-run
    """
    with connect(url, queue=queue) as app:
        need_queue(app, queue)
        total = _waiting(app, queue)
        if not dry_run and (total or yes):
            if not yes:
                messages, broker = output.plural(total, "message"), app.transport.traits.name
                output.confirm(f"Delete {messages} from {queue!r} on {broker}?")
                if (now := _waiting(app, queue)) > total:
                    raise click.ClickException(
                        f"{queue!r} has {now:,} messages by now, so nothing was deleted; "
                        "stop its producers, or give --yes to delete however many there are"
                    )
            with output.progress("Deleting"):
                total = app.transport.admin.purge(queue)
    report_deletion(queue, total, "message", dry_run, as_json)


@click.command()
@options.url_option
@_whole_file
@options.duration_option("--keep-expired", default="7d", help="Remove older expired messages.")
@options.duration_option("--keep-dead", help="Remove older dead letters. Default: keep them all.")
@options.duration_option("--keep-retries", help="Remove older retry records. Default: keep all.")
@options.dry_run_option
@options.yes_option
@options.json_option
def maintain(
    url: str, queue: str | None, dry_run: bool, yes: bool, as_json: bool, **keep: Any
) -> None:
    """Apply retention to the embedded queue, and give disk space back.

    Workers carry on meanwhile. It also prunes retry and idempotency records.

    \b
    Example:
      babelqueue maintain --keep-dead 30d --yes
    """
    if queue is not None and keep["keep_dead"] is not None:
        raise click.UsageError(
            "--keep-dead covers every queue in the file; for one, use 'dead purge --older-than'"
        )
    with connect(url) as app:
        run = partial(need_storage(app, "maintain").maintain, **keep)
        if not (dry_run or yes):
            plan = run(dry_run=True)
            if doomed := plan.removed_finished + plan.removed_expired + plan.removed_dead:
                messages = output.plural(doomed, "finished, expired or dead message")
                output.confirm(f"Delete {messages} from all queues?")
        with output.progress("Maintaining"):
            done = run(dry_run=dry_run)
    if as_json:
        output.show_json(
            {name: getattr(done, name) for name in _MAINTENANCE} | {"dry_run": dry_run}
        )
    else:
        rows = [(label, getattr(done, name)) for name, label in _MAINTENANCE.items()]
        output.draw(output.table(["Dry run" if dry_run else "Done", "Count"], rows))


@click.command()
@click.argument("path")
@options.url_option
@_whole_file
@options.json_option
def backup(path: str, url: str, queue: str | None, as_json: bool) -> None:
    """Copy the embedded queue to a new file, while it stays in use.

    \b
    Example:
      babelqueue backup /var/backups/jobs-monday.db --url sqlite:///jobs.db
    """
    with connect(url) as app, output.progress("Copying"):
        need_storage(app, "backup").backup(path)
    size = os.path.getsize(path)
    output.report(as_json, {"path": path, "bytes": size}, f"Wrote {size:,} bytes to {path}")


def _waiting(app: "BabelQueue", queue: str) -> int:
    counts = app.transport.admin.count(queue)
    return (counts.ready or 0) + (counts.delayed or 0)


def report_deletion(queue: str, count: int, noun: str, dry_run: bool, as_json: bool) -> None:
    outcome = {"queue": queue, "messages": count, "dry_run": dry_run}
    verb = "Would delete" if dry_run else "Deleted"
    output.report(as_json, outcome, f"{verb} {output.plural(count, noun)} from {queue}")
