"""`babelqueue relay`."""

from contextlib import closing

import click

from babelqueue.cli import output
from babelqueue.cli.connection import connect
from babelqueue.cli.options import json_option, outbox_option, queue_option, url_option
from babelqueue.cli.runner.logs import log_to_stderr


@click.command()
@outbox_option(required=True)
@url_option
@queue_option
@click.option("--table", metavar="NAME", default="babelqueue_outbox", show_default=True)
@click.option("--burst", is_flag=True, help="Stop when no row is due.")
@json_option
def relay(outbox: str, url: str, queue: str, table: str, burst: bool, as_json: bool) -> None:
    """Send the rows of an outbox to the broker until stopped.

    They are the messages that were published with connection=, or saved by Outbox.write. --queue
    is for envelopes that name none.

    \b
    Example:
      babelqueue relay --outbox postgresql://db/shop --url redis://localhost:6379/0
    """
    from babelqueue.outbox.databases import store_opener
    from babelqueue.outbox.relay import OutboxRelay

    log_to_stderr("json" if as_json else "text")
    store = store_opener(outbox, table)()
    with closing(store), connect(url, create=True, queue=queue) as app:
        store.create_table(upgrade=False)
        if not burst:
            OutboxRelay(app, store).run()
            return
        result = OutboxRelay(app, store).drain()
    counts = {"published": result.published, "failed": result.failed}
    output.report(as_json, counts, f"published {result.published:,}, failed {result.failed:,}")
    if result.failed:
        raise click.exceptions.Exit(1)
