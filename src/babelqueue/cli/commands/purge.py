"""`babelqueue purge`."""

import click

from babelqueue.admin.text import plural
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect
from babelqueue.cli.errors import with_remedy


@click.command()
@options.one_queue
@options.state_option
@options.dry_run_option
@options.yes_option
def purge(url: str, state: str | None, queue: str, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete a queue's waiting messages for good.

    In-flight messages and dead letters stay. So do delayed ones, on a broker that cannot reach
    them.

    \b
    Example:
      babelqueue purge --queue orders --dry-run
    """
    from babelqueue.admin.queues import QueueGrewError, count_waiting, purge

    with connect(url, queue=queue, state=state) as app:
        total = count_waiting(app, queue)
        if not dry_run and (total or yes):
            if not yes:
                messages, broker = plural(total, "message"), app.transport.traits.name
                output.confirm(f"Delete {messages} from {queue!r} on {broker}?")
            remedy = "stop its producers, or give --yes to delete however many there are"
            with with_remedy(QueueGrewError, remedy), output.progress("Deleting"):
                total = purge(app, queue, at_most=None if yes else total)
    output.report_deletion(queue, total, "message", dry_run, as_json)
