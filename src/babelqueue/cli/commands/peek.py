"""`babelqueue peek` and `inspect`."""

from contextlib import closing
from itertools import islice
from typing import Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect
from babelqueue.cli.errors import with_remedy

_REMEDY = "give --use-attempts"

_use_attempts_option = click.option(
    "--use-attempts",
    is_flag=True,
    help="SQS: look at waiting messages, though each look uses up one of their attempts.",
)


@click.command()
@options.one_queue
@options.limit_option
@click.option(
    "--state",
    type=click.Choice(["ready", "delayed", "in-flight", "expired", "finished"]),
    default="ready",
    show_default=True,
    help="The others need Redis, PostgreSQL or the embedded queue.",
)
@_use_attempts_option
def peek(url: str, queue: str, limit: int, state: str, use_attempts: bool, as_json: bool) -> None:
    """List a queue's next messages without consuming them.

    \b
    Example:
      babelqueue peek --queue orders --limit 5
    """
    from babelqueue.admin.messages import peek
    from babelqueue.admin.reading import UsesAttemptsError
    from babelqueue.cli.message_output import message_fields, row_of

    with (
        connect(url, queue=queue) as app,
        with_remedy(UsesAttemptsError, _REMEDY),
        closing(peek(app, queue, state, use_attempts=use_attempts)) as found,
    ):
        messages = islice(found, limit or None)
        if as_json:
            output.show_json_array(message_fields(it.body, it.headers) for it in messages)
            return
        rows, none = (row_of(it.body) for it in messages), f"{queue} has no {state} messages"
        output.show_rows(["Id", "URN", "Age", "Data"], rows, folding=["URN", "Data"], none=none)


@click.command()
@click.argument("message_id", metavar="ID")
@options.one_queue
@options.dead_letter_queue_option
@_use_attempts_option
def inspect(message_id: str, url: str, use_attempts: bool, as_json: bool, **queues: Any) -> None:
    """Show one message or dead letter without consuming it.

    Redis, PostgreSQL and the embedded queue find it in any state; others, only if ready or dead.

    \b
    Example:
      babelqueue inspect 0b4e7a0e-5fe1-4c5e-9d57-3f6a1c2d8e90 --queue orders
    """
    from msgspec.structs import asdict

    from babelqueue.admin.messages import NotSearchedError, inspect
    from babelqueue.cli.message_output import message_fields, show_message

    with (
        connect(url, **queues) as app,
        with_remedy(NotSearchedError, _REMEDY),
        output.progress("Searching", hidden=app.transport.browser is not None) as advance,
    ):
        found = inspect(app, app.queue, message_id, use_attempts=use_attempts, on_progress=advance)
    details = asdict(found)
    del details["ref"]
    contents = message_fields(details.pop("body"), details.pop("headers"))
    show_message({"id": message_id} | details | contents, as_json)
