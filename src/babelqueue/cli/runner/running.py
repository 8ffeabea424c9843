"""Runs a worker command: in this process, or as the supervisor of others."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import click

from babelqueue import BabelQueue
from babelqueue.cli.project import Project
from babelqueue.cli.runner.app_loader import load_app
from babelqueue.cli.runner.logs import log_to_stderr
from babelqueue.cli.runner.status_reports import MetricFamily, report_on
from babelqueue.cli.runner.worker_options import WorkerOptions
from babelqueue.core.urls import without_secrets
from babelqueue.exceptions import ConfigurationError

if TYPE_CHECKING:
    from babelqueue.cli.runner.http_probes import Reports

log = logging.getLogger("babelqueue.worker")


def run_worker(options: WorkerOptions, project: Project | None) -> int:
    """Returns how many messages were delivered. A supervised worker ends with click's `Exit`."""
    given = {"BABELQUEUE_URL": options.url, "BABELQUEUE_STATE_URL": options.state}
    changed = {name: url for name, url in given.items() if url and url != os.environ.get(name)}
    is_supervisor = options.is_supervised and options.supervisor is None
    # A project has made its app before its command starts, and so too early for these variables.
    command = _own_command(project) if is_supervisor or (project and changed) else None
    os.environ.update(changed)
    if command and is_supervisor:
        _supervise(options, command)
    elif command:
        os.execv(command[0], [*command])

    if project and not options.target:
        return _run_here(project.app, options)
    with load_app(options.target or "") as app:
        return _run_here(app, options)


def _own_command(project: Project | None) -> Sequence[str]:
    if not project:
        return [sys.executable, "-m", "babelqueue", *sys.argv[sys.argv.index("worker") :]]
    if not project.command:
        raise click.UsageError(
            "--url, --state, --processes, --max-memory and --reload start the command again, "
            "so they work only on the command line"
        )
    return project.command


def _supervise(options: WorkerOptions, command: Sequence[str]) -> NoReturn:
    from babelqueue.cli.runner.supervisor import Supervisor

    log_to_stderr(options.log_format or "text")
    supervisor = Supervisor(command, options.processes or 1, burst=options.burst)
    _serve(options, supervisor.reports)
    if not options.reload:
        raise click.exceptions.Exit(supervisor.run())

    from babelqueue.cli.runner.reloading import SourceWatcher

    with SourceWatcher(os.getcwd()) as watcher:
        supervisor.run_reloading(watcher.has_changed)
    raise click.exceptions.Exit(0)


def _run_here(app: BabelQueue, options: WorkerOptions) -> int:
    name = options.target or "the project"
    if options.url is not None and app.broker != without_secrets(options.url):
        raise click.UsageError(f"{name} names its own broker, so --url would be ignored")
    if options.state is not None and app.given_state not in (None, options.state):
        raise click.UsageError(f"{name} names its own state store, so --state would be ignored")
    if options.outbox is not None:
        from babelqueue.outbox.in_worker import RelayInWorker

        app.middlewares.add(RelayInWorker(app, options.outbox))
    if options.log_format:
        log_to_stderr(options.log_format)
    report = partial(report_on, app, None if options.http_port is None else _metrics_collector(app))
    if options.supervisor is None:
        _serve(options, lambda: {1: report()})
        return options.run(app)

    from babelqueue.cli.runner.child import Child

    raise click.exceptions.Exit(Child(app, options.supervisor, report, options).run())


def _metrics_collector(app: BabelQueue) -> Callable[[], list[MetricFamily]] | None:
    try:
        from babelqueue.cli.runner.metrics import measure

        return measure(app)
    except ConfigurationError as error:
        log.warning("serving no metrics: %s", error)
        return None


def _serve(options: WorkerOptions, reports: Callable[[], "Reports"]) -> None:
    if options.http_port is not None:
        from babelqueue.cli.runner.http_probes import serve

        port = serve(options.http_host, options.http_port, reports)
        log.info("probes and metrics are on %s:%d", options.http_host, port)
