"""`babelqueue worker`."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import click

from babelqueue.cli.options import count_option, outbox_option
from babelqueue.cli.runner.logs import log_to_stderr
from babelqueue.core.init_process import run_under_an_init
from babelqueue.exceptions import ConfigurationError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.cli.runner.http_probes import Reports
    from babelqueue.cli.runner.status_reports import MetricFamily

log = logging.getLogger("babelqueue.worker")


@click.command()
@click.argument("target", metavar="MODULE:APP")
@click.option("--url", metavar="URL", help="Sets $BABELQUEUE_URL, for an app that names no broker.")
@click.option(
    "--queue",
    "queues",
    metavar="NAME",
    multiple=True,
    help="Repeat for several. Default: the app's.",
)
@count_option("--concurrency", help="Handlers at once in each process. Default: the app's.")
@click.option("--burst", is_flag=True, help="Stop when the queues are empty.")
@outbox_option()
@count_option("--processes", help="Run this many, and replace any that die.")
@count_option("--max-messages", help="Replace a process after this many.")
@count_option("--max-memory", metavar="MB", help="Replace a process that grows past this.")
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
def worker(
    target: str,
    url: str | None,
    queues: tuple[str, ...],
    concurrency: int | None,
    burst: bool,
    outbox: str | None,
    processes: int | None,
    max_messages: int | None,
    max_memory: int | None,
    log_format: str,
    http_port: int | None,
    http_host: str,
    supervisor: int | None,
) -> None:
    """Run an app's handlers until stopped.

    MODULE:APP names a BabelQueue: shop:app is the variable app in shop.py. Ctrl-C or SIGTERM lets
    running handlers finish; a second signal exits at once.

    \b
    Example:
      babelqueue worker shop:app --queue orders --processes 4 --concurrency 8
    """
    run_under_an_init()
    if supervisor is None and (processes or max_messages or max_memory):
        from babelqueue.cli.runner.supervisor import Supervisor

        log_to_stderr(log_format)
        children = Supervisor(sys.argv[sys.argv.index("worker") + 1 :], processes or 1, burst=burst)
        _serve(http_host, http_port, children.reports)
        raise click.exceptions.Exit(children.run())

    from babelqueue.cli.runner.app_loader import load_app
    from babelqueue.cli.runner.status_reports import report_on
    from babelqueue.core.urls import without_secrets

    if url is not None:
        os.environ["BABELQUEUE_URL"] = url
    with load_app(target) as app:
        if url is not None and app.broker != without_secrets(url):
            raise click.UsageError(f"{target} names its own broker, so --url would be ignored")
        if outbox is not None:
            from babelqueue.outbox.in_worker import RelayInWorker

            app.middlewares.add(RelayInWorker(app, outbox))
        log_to_stderr(log_format)
        report = partial(report_on, app, None if http_port is None else _metrics_collector(app))
        if supervisor is None:
            _serve(http_host, http_port, lambda: {1: report()})
            app.run(queues, burst=burst, concurrency=concurrency)
            return

        from babelqueue.cli.runner.child import Child

        Child(app, supervisor, report, max_memory).run(queues, burst, concurrency, max_messages)


def _metrics_collector(app: "BabelQueue") -> Callable[[], list["MetricFamily"]] | None:
    try:
        from babelqueue.cli.runner.metrics import measure

        return measure(app)
    except ConfigurationError as error:
        log.warning("serving no metrics: %s", error)
        return None


def _serve(host: str, port: int | None, reports: Callable[[], "Reports"]) -> None:
    if port is not None:
        from babelqueue.cli.runner.http_probes import serve

        port = serve(host, port, reports)
        log.info("probes and metrics are on %s:%d", host, port)
