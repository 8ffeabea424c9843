"""`babelqueue pop`, `ack` and `release`."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect
from babelqueue.cli.errors import with_remedy
from babelqueue.exceptions import LeaseLostError, MessageNotFoundError


@click.command()
@options.one_queue
@options.state_option
@click.option("--ack", "then_ack", is_flag=True, help="Remove it for good, once it is printed.")
@options.duration_option("--wait", help="For a message to arrive.")
def pop(
    url: str, state: str | None, queue: str, then_ack: bool, wait: float | None, as_json: bool
) -> None:
    """Reserve one message, and print it with a receipt.

    Unless you ack or release it, it returns when its lease expires. The embedded queue,
    PostgreSQL, Redis and SQS give receipts; elsewhere, use --ack. The status is 1 if there is
    no message.

    \b
    Example:
      babelqueue pop --queue orders
    """
    from babelqueue.admin.receipts import pop
    from babelqueue.cli.message_output import message_fields, show_message

    with (
        connect(url, queue=queue, state=state) as app,
        with_remedy(MessageNotFoundError, "--wait waits for one"),
        pop(app, queue, wait=wait, then_ack=then_ack) as (message, receipt),
    ):
        show_message(message_fields(message.body, message.headers) | {"receipt": receipt}, as_json)


@click.command()
@click.argument("receipt")
@options.one_queue
@options.state_option
def ack(receipt: str, url: str, state: str | None, queue: str, as_json: bool) -> None:
    """Remove a message that pop reserved.

    \b
    Example:
      babelqueue ack "$(babelqueue pop --json | jq -r .receipt)"
    """
    from babelqueue.admin.receipts import ack

    with connect(url, queue=queue, state=state) as app, _explaining_bad_receipts(queue):
        ack(app, queue, receipt)
    output.report(as_json, {"queue": queue, "action": "ack"}, f"Removed it from {queue}")


@click.command()
@click.argument("receipt")
@options.one_queue
@options.duration_option("--delay", default="0", help="Hold it back for this long.")
def release(receipt: str, url: str, queue: str, delay: float, as_json: bool) -> None:
    """Give back a message that pop reserved, unchanged.

    \b
    Example:
      babelqueue release RECEIPT --queue orders --delay 10m
    """
    from babelqueue.admin.receipts import release

    with connect(url, queue=queue) as app, _explaining_bad_receipts(queue):
        release(app, queue, receipt, delay)
    output.report(as_json, {"queue": queue, "action": "release"}, f"Gave it back to {queue}")


@contextmanager
def _explaining_bad_receipts(queue: str) -> Iterator[None]:
    from babelqueue.admin.receipts import InvalidReceiptError

    try:
        yield
    except InvalidReceiptError:
        raise click.UsageError("RECEIPT must be one that pop printed on this broker") from None
    except LeaseLostError:
        raise LeaseLostError(
            f"no message on {queue!r} has this receipt: it was settled already, its lease "
            "expired, or it is from another --queue"
        ) from None
