"""`babelqueue worker`. `manage.py babelqueue_worker` takes its options from here."""

from typing import Any

import click

from babelqueue.cli.options import count_option, outbox_option
from babelqueue.cli.project import current_project
from babelqueue.core.init_process import run_under_an_init


def _weight(text: str) -> tuple[str, int]:
    name, _, weight = text.rpartition("=")
    if not (name and weight.isdecimal() and 0 < int(weight) <= 10**6):
        why = f"{text!r} is not a queue and a number from 1 to a million, as in paid=3"
        raise click.BadParameter(why)
    return name, int(weight)


@click.command()
@click.argument("target", metavar="MODULE:APP", required=False)
@click.option("--url", metavar="URL", help="Sets $BABELQUEUE_URL, for an app that names no broker.")
@click.option(
    "--state", metavar="URL", help="Sets $BABELQUEUE_STATE_URL, for an app that names no store."
)
@click.option(
    "--queue",
    "queues",
    metavar="NAME",
    multiple=True,
    help="Repeat for several. Default: the app's.",
)
@click.option(
    "--order",
    type=click.Choice(["strict"]),
    help="Take from a queue only while those before it are empty.",
)
@click.option(
    "--weight",
    "weights",
    metavar="QUEUE=N",
    type=_weight,
    multiple=True,
    help="A queue's share of the worker. Repeat for several; the others have 1.",
)
@count_option("--concurrency", help="Handlers at once in each process. Default: the app's.")
@click.option("--burst", is_flag=True, help="Stop when the queues are empty.")
@outbox_option()
@count_option("--processes", help="Run this many, and replace any that die.")
@count_option("--max-messages", help="Replace a process after this many.")
@count_option("--max-memory", metavar="MB", help="Replace a process that grows past this.")
@click.option("--reload", is_flag=True, help="Restart when a .py file under this folder changes.")
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True
)
@click.option(
    "--http-port",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    help="Serve /live, /ready and /metrics.",
)
@click.option("--http-host", metavar="ADDRESS", default="127.0.0.1", show_default=True)
@click.option("--supervisor", type=int, hidden=True)
def worker(**options: Any) -> None:
    """Run an app's handlers until stopped.

    MODULE:APP names a BabelQueue: shop:app is the variable app in shop.py. Ctrl-C or SIGTERM lets
    running handlers finish; a second signal exits at once.

    \b
    Example:
      babelqueue worker shop:app --queue orders --processes 4 --concurrency 8
    """
    project = current_project()
    if not project:
        if options["target"] is None:
            raise click.UsageError("Missing argument 'MODULE:APP'")
        run_under_an_init()

    from babelqueue.cli.runner.running import run_worker
    from babelqueue.cli.runner.worker_options import WorkerOptions

    run_worker(WorkerOptions(**options), project)
