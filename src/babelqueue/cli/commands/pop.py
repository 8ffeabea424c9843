"""`babelqueue pop`, `ack` and `release`."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, need_queue
from babelqueue.exceptions import BabelQueueError, LeaseLostError, UnsupportedError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.core.messages import Delivery
    from babelqueue.transports.consumer import Consumer

_TIME_TO_JOIN = 15.0
"""A broker may take this long to give a new consumer the messages that it has."""


@click.command()
@options.one_queue
@click.option("--ack", "then_ack", is_flag=True, help="Remove it for good, once it is printed.")
@options.duration_option("--wait", help="For a message to arrive.")
def pop(url: str, queue: str, then_ack: bool, wait: float | None, as_json: bool) -> None:
    """Reserve one message, and print it with a receipt.

    Unless you ack or release it, it returns when its lease lapses. The embedded queue, Redis
    and SQS give receipts; elsewhere, use --ack. The status is 1 if there is no message.

    \b
    Example:
      babelqueue pop --queue orders
    """
    from babelqueue.cli.message_output import message_fields, show_message

    with _consumer(url, queue, needs_receipts=not then_ack) as (app, consumer):
        if wait is None:
            wait = _TIME_TO_JOIN if app.transport.admin.count(queue).ready else 0
        give_up = time.monotonic() + wait
        while not (reserved := consumer.reserve(1, min(wait, 1))):
            if time.monotonic() >= give_up:
                raise click.ClickException(f"{queue!r} gave no message; --wait waits for one")
        (delivery,) = reserved
        receipt = None if then_ack else consumer.write_receipt(delivery)
        try:
            fields = message_fields(delivery.body, dict(delivery.headers))
            show_message(fields | {"receipt": receipt}, as_json)
        except BaseException:
            with suppress(BabelQueueError):
                _settle(consumer, delivery, "release")
            raise
        if then_ack:
            _settle(consumer, delivery, "ack")


@click.command()
@click.argument("receipt")
@options.one_queue
def ack(receipt: str, url: str, queue: str, as_json: bool) -> None:
    """Remove a message that pop reserved.

    \b
    Example:
      babelqueue ack "$(babelqueue pop --json | jq -r .receipt)"
    """
    _settle_by_receipt(url, queue, receipt, "ack")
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
    _settle_by_receipt(url, queue, receipt, "release", delay)
    output.report(as_json, {"queue": queue, "action": "release"}, f"Gave it back to {queue}")


@contextmanager
def _consumer(
    url: str, queue: str, needs_receipts: bool
) -> Iterator[tuple["BabelQueue", "Consumer"]]:
    with connect(url, queue=queue) as app:
        need_queue(app, queue)
        with closing(app.transport.open(queue)) as consumer:
            if needs_receipts and not consumer.has_lasting_receipts:
                raise UnsupportedError(
                    f"on {app.transport.traits.name} a receipt ends with the command that got it, "
                    "so nothing was done; 'peek' looks, and 'pop --ack' takes a message for good"
                )
            yield app, consumer


def _settle_by_receipt(url: str, queue: str, receipt: str, action: str, delay: float = 0) -> None:
    with _consumer(url, queue, needs_receipts=True) as (_, consumer):
        try:
            _settle(consumer, consumer.read_receipt(receipt), action, delay)
        except ValueError:
            raise click.UsageError("RECEIPT must be one that pop printed on this broker") from None
        except LeaseLostError:
            raise LeaseLostError(
                f"no message on {queue!r} has this receipt: it was settled already, its lease "
                "lapsed, or it is from another --queue"
            ) from None


def _settle(consumer: "Consumer", delivery: "Delivery", action: str, delay: float = 0) -> None:
    from babelqueue.core.messages import Action, Settlement

    for failure in consumer.settle([Settlement(Action(action), delivery, delay=delay)]):
        raise failure.error
