"""`babelqueue stranded`."""

import click

from babelqueue.admin.text import duration, plural
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect


@click.command()
@options.one_queue
@options.duration_option("--watch", default="60s", help="Make it longer than your longest job.")
@click.option("--requeue", is_flag=True, help="Make them ready again.")
@options.yes_option
def stranded(url: str, queue: str, watch: float, requeue: bool, yes: bool, as_json: bool) -> None:
    """List or requeue what another SDK reserved on Redis and never finished.

    Such a message has no lease. It counts as stranded if it stays reserved while it is watched.

    \b
    Example:
      babelqueue stranded --queue orders --watch 5m --requeue
    """
    from babelqueue.admin import stranded as reservations
    from babelqueue.cli.message_output import message_fields, row_of

    with connect(url, queue=queue) as app:
        with output.progress(f"Watching for {duration(watch)}", hidden=as_json):
            found = reservations.find_stranded(app, queue, watch)
        if not as_json:
            rows, none = (row_of(it.body) for it in found), f"{queue} has no stranded messages"
            output.show_rows(["Id", "URN", "Age", "Data"], rows, folding=["URN", "Data"], none=none)
            if len(found) == reservations.MAX_LISTED:
                output.note("There may be more: run this again after these are requeued")
        elif not requeue:
            output.show_json_array(message_fields(it.body, it.headers) for it in found)
        if requeue and (found or as_json):
            if found and not yes:
                count = plural(len(found), "message")
                output.confirm(
                    f"Requeue {count}? Any that a worker is still running will run twice."
                )
            moved = reservations.requeue(app, queue, found)
            sentence = f"Requeued {plural(moved, 'message')} on {queue}"
            output.report(as_json, {"queue": queue, "messages": moved}, sentence)
