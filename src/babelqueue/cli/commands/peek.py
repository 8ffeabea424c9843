"""`babelqueue peek` and `inspect`."""

from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, exists, need_queue, need_storage, storage_of
from babelqueue.exceptions import MessageNotFoundError, UnsupportedError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.core.messages import Delivery
    from babelqueue.transports.storage import StoredMessage

_STORED = ("priority", "last_error", "holder")
_STORED_TIMES = ("due_at", "expires_at", "leased_until")
_COSTLY = "on SQS a look at waiting messages uses up one of their attempts; give --use-attempts"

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
    help="The others need the embedded queue.",
)
@_use_attempts_option
def peek(url: str, queue: str, limit: int, state: str, use_attempts: bool, as_json: bool) -> None:
    """List a queue's next messages without consuming them.

    \b
    Example:
      babelqueue peek --queue orders --limit 5
    """
    from babelqueue.cli.message_output import message_fields, row_of

    with connect(url, queue=queue) as app, closing(_in_state(app, state)) as found:
        if app.transport.traits.counts_receives and not use_attempts:
            raise UnsupportedError(_COSTLY)
        messages = islice(found, limit or None)
        if as_json:
            output.show_json_array(message_fields(it.body, dict(it.headers)) for it in messages)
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

    The embedded queue finds it in any state; other brokers, only while it is ready or dead.

    \b
    Example:
      babelqueue inspect 0b4e7a0e-5fe1-4c5e-9d57-3f6a1c2d8e90 --queue orders
    """
    from babelqueue.cli.message_output import show_message

    with connect(url, **queues) as app:
        need_queue(app, queue := app.queue)
        dead_letters = app.dead_letter_queue_of(queue)
        may_look = use_attempts or not app.transport.traits.counts_receives
        fields = _find(app, queue, message_id) if may_look else None
        if not fields and exists(app, dead_letters) is not False:
            fields = _find(app, dead_letters, message_id)
        if not (fields or may_look):
            raise MessageNotFoundError(f"{dead_letters!r} has no such id, and {_COSTLY}")
        if not fields:
            unseen = "" if storage_of(app) else "; a delayed or in-flight message cannot be seen"
            raise MessageNotFoundError(
                f"neither {queue!r} nor {dead_letters!r} has the id {message_id!r}{unseen}"
            )
    if fields["queue"] == dead_letters and fields["state"] == "ready":
        fields["state"] = "dead"
    show_message(fields, as_json)


def ready_messages(app: "BabelQueue", queue: str) -> Generator["Delivery", None, None]:
    """Close it, so that whatever the scan holds goes back."""
    with app.transport.admin.scan(queue) as scan:
        for batch in scan:
            yield from batch


def _in_state(app: "BabelQueue", state: str) -> Generator["Delivery | StoredMessage", None, None]:
    if state == "ready":
        need_queue(app, app.queue)
        yield from ready_messages(app, app.queue)
        return
    storage, after = need_storage(app, f"--state {state}"), 0
    while page := storage.messages(app.queue, state.replace("-", "_"), after=after):
        yield from page
        after = page[-1].position


def _find(app: "BabelQueue", queue: str, message_id: str) -> dict[str, Any] | None:
    from babelqueue.cli.message_output import message_fields
    from babelqueue.envelope.summary import summarize

    fields: dict[str, Any] = {"id": message_id, "queue": queue, "state": "ready"}
    fields |= dict.fromkeys(_STORED + _STORED_TIMES)
    if storage := storage_of(app):
        with suppress(MessageNotFoundError):
            stored = storage.inspect(queue, message_id)
            fields |= {name: getattr(stored, name) for name in ("state", *_STORED)}
            for name in _STORED_TIMES:
                fields[name] = (seconds := getattr(stored, name)) and int(seconds * 1000)
            return fields | message_fields(stored.body, stored.headers)
        return None
    with output.progress("Searching") as advance, closing(ready_messages(app, queue)) as messages:
        for message in messages:
            if summarize(message.body).id == message_id:
                return fields | message_fields(message.body, dict(message.headers))
            advance(1)
    return None
