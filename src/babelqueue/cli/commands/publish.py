"""`babelqueue publish`."""

import io
import sys
from typing import TYPE_CHECKING, Any, cast

import click

from babelqueue.admin.text import plural
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect

if TYPE_CHECKING:
    from babelqueue.publishing.options import PublishOptions

_NOTHING_TO_SEND = "give the message as JSON, or --file F, or pipe messages in"


def _pairs(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> object:
    if not all(pair.find("=") > 0 for pair in pairs):
        raise click.BadParameter("write it as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs) or None


@click.command()
@click.argument("urn", required=False)
@click.argument("text", metavar="[JSON]", required=False)
@options.one_queue
@options.state_option
@click.option(
    "--file", metavar="F", type=click.File("rb"), help="JSON Lines or an array; - is stdin."
)
@click.option("--raw", is_flag=True, help="Send finished envelopes unchanged. Leave URN out.")
@options.duration_option("--delay", help="Hold it back for this long: 90, 10m, 2h.")
@click.option("--key", metavar="KEY", help="Messages with one key run in order.")
@click.option("--header", "headers", metavar="NAME=VALUE", multiple=True, callback=_pairs)
@click.option("--meta", metavar="NAME=VALUE", multiple=True, callback=_pairs)
@click.option("--trace-id", metavar="ID", help="Continue this trace.")
@click.option("--track", is_flag=True, default=None, help="Record it as queued, for 'job show'.")
@click.option("--debounce-key", metavar="KEY", help="Of those that wait with it, the newest runs.")
@click.option("--priority", metavar="N", type=int, help="SQL brokers: higher runs first.")
@options.duration_option("--ttl", help="Never handle it later than this.")
@click.option("--dedupe-key", metavar="KEY", help="SQL brokers: one message a key at a time.")
@click.option("--id", metavar="ID", help="SQL brokers: your own id.")
@click.option("--on-conflict", type=click.Choice(["raise", "ignore", "replace"]), help="For --id.")
def publish(
    urn: str | None,
    text: str | None,
    url: str,
    state: str | None,
    queue: str,
    file: io.BufferedIOBase | None,
    raw: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Send one message and print its id, or send a file of them.

    JSON is the message's data, an object. Its numbers travel digit for digit. A file is checked
    before anything from it is sent. With neither, messages come from standard input.

    \b
    Example:
      babelqueue publish urn:shop:orders:created '{"order_id": 7}' --queue orders
      babelqueue publish urn:shop:orders:created --file orders.jsonl --delay 10m
    """
    from babelqueue.cli.publishing.sending import FromEnvelopes, FromPayloads, send_file

    if raw:
        if text is not None or any(given[name] for name in ("trace_id", "meta", "id")):
            raise click.UsageError("a --raw envelope has its own URN, --trace-id, --meta and --id")
        if given["debounce_key"] is not None:
            raise click.UsageError("--debounce-key adds to the envelope, so it cannot be --raw")
        text = urn
    elif urn is None:
        raise click.UsageError("name the message's URN, such as urn:shop:orders:created")
    if text is not None and file:
        raise click.UsageError(f"give {'an envelope' if raw else 'JSON'} or --file, not both")
    if text is None and not file and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError(_NOTHING_TO_SEND)
    if text is None and (given["id"] or given["dedupe_key"]):
        raise click.UsageError("--id and --dedupe-key name one message, so they need JSON")

    chosen = cast("PublishOptions", {name: it for name, it in given.items() if it is not None})
    with connect(url, queue=queue, state=state, create=True) as app:
        builder = FromEnvelopes(app, chosen) if raw else FromPayloads(app, urn or "", chosen)
        if text is not None:
            message = builder.make(text)
            earlier = (app.publisher.send_now([message])).get(0)
            id = earlier or message.summary.id
            outcome = {"queue": queue, "published": int(not earlier)}
            with output.optional():
                output.report(as_json, outcome | {"id": id}, id)
            return
        source = file or cast(io.BufferedIOBase, sys.stdin.buffer)
        sent = send_file(app.publisher, builder, source)
    if not (sent or file):
        raise click.UsageError(_NOTHING_TO_SEND)
    sentence = f"Published {plural(sent, 'message')} to {queue}"
    with output.optional():
        output.report(as_json, {"queue": queue, "published": sent, "id": None}, sentence)
