"""`babelqueue maintain` and `backup`."""

from typing import Any

import click

from babelqueue.admin.text import plural
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect

_all_queues = click.option(
    "--queue", metavar="NAME", help="Has no effect: this covers every queue."
)
_MAINTENANCE = {
    "reclaimed": "Expired leases reclaimed",
    "expired": "Messages expired",
    "removed_finished": "Finished messages removed",
    "removed_expired": "Expired messages removed",
    "removed_dead": "Dead letters removed",
    "removed_workers": "Stale workers forgotten",
    "removed_retries": "Retry records removed",
    "removed_claims": "Idempotency records removed",
    "removed_state": "Expired state records removed",
    "freed_bytes": "Bytes freed",
}


@click.command()
@options.url_option
@_all_queues
@options.duration_option("--keep-expired", default="7d", help="Remove older expired messages.")
@options.duration_option("--keep-dead", help="Remove older dead letters. Default: keep them all.")
@options.duration_option("--keep-retries", help="Remove older retry records. Default: keep all.")
@options.dry_run_option
@options.yes_option
@options.json_option
def maintain(
    url: str, queue: str | None, dry_run: bool, yes: bool, as_json: bool, **keep: Any
) -> None:
    """Apply retention on PostgreSQL or the embedded queue, and free the space.

    Workers carry on meanwhile. It also prunes retry and idempotency records.

    \b
    Example:
      babelqueue maintain --keep-dead 30d --yes
    """
    from babelqueue.admin.maintenance import maintain

    if queue is not None and keep["keep_dead"] is not None:
        raise click.UsageError(
            "--keep-dead covers every queue; for one, use 'dead purge --older-than'"
        )
    with connect(url) as app:
        if not (dry_run or yes):
            plan = maintain(app, dry_run=True, **keep)
            if count := plan.removed_finished + plan.removed_expired + plan.removed_dead:
                messages = plural(count, "finished, expired or dead message")
                output.confirm(f"Delete {messages} from all queues?")
        with output.progress("Maintaining"):
            done = maintain(app, dry_run=dry_run, **keep)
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
@_all_queues
@options.json_option
def backup(path: str, url: str, queue: str | None, as_json: bool) -> None:
    """Copy the embedded queue to a new file, while it stays in use.

    \b
    Example:
      babelqueue backup /var/backups/jobs-monday.db --url sqlite:///jobs.db
    """
    from babelqueue.admin.maintenance import backup

    with connect(url) as app, output.progress("Copying"):
        size = backup(app, path)
    output.report(as_json, {"path": path, "bytes": size}, f"Wrote {size:,} bytes to {path}")
