"""`manage.py babelqueue_worker`: the options of `babelqueue worker`, for the project's app."""

import sys
from argparse import SUPPRESS
from collections.abc import Iterator, Mapping
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from babelqueue.cli.commands.worker import worker
from babelqueue.cli.errors import FAILURE, MISUSE, one_line
from babelqueue.cli.project import Project
from babelqueue.cli.runner.running import run_worker
from babelqueue.cli.runner.worker_options import WorkerOptions
from babelqueue.core.init_process import own_command, restart_under_an_init
from babelqueue.django.project import configured_options, get_app
from babelqueue.exceptions import BabelQueueError, ConfigurationError

_OPTIONS = {
    each.opts[0].removeprefix("--").replace("-", "_"): each
    for each in worker.params
    if isinstance(each, click.Option)
}
"""By the names that `call_command` takes."""
_MAX_MESSAGES_HELP = (
    "Stop after N messages, or when the queues are empty. With --processes, --max-memory or "
    "--reload, replace a process after N instead."
)


class Command(BaseCommand):
    help = "Run the project's BabelQueue handlers until stopped."
    _command: list[str] | None = None

    def add_arguments(self, parser: CommandParser) -> None:
        for name, option in _OPTIONS.items():
            text = _MAX_MESSAGES_HELP if name == "max_messages" else option.help
            settings: dict[str, Any] = {"action": "store_true"}
            if not option.is_flag:
                settings = {
                    "action": "append" if option.multiple else "store",
                    "metavar": option.make_metavar(click.Context(worker)).strip("[]"),
                    "type": int if name == "max_messages" else str,
                }
            parser.add_argument(*option.opts, help=SUPPRESS if option.hidden else text, **settings)
        parser.add_argument(
            "--timeout",
            type=float,
            default=1.0,
            metavar="SECONDS",
            help="How long a queue must be silent to count as empty. Default: 1.",
        )

    def run_from_argv(self, argv: list[str]) -> None:
        # Not in `handle`, because `call_command` must not restart the program that calls it.
        restart_under_an_init()
        self._command = own_command()
        super().run_from_argv(argv)

    def handle(self, *args: Any, **given: Any) -> None:
        project = Project(get_app(), configured_options(), self._command)
        try:
            count = run_worker(_worker_options(given), project)
        except click.exceptions.Exit as end:
            sys.exit(end.exit_code)
        except (BabelQueueError, click.ClickException) as error:
            text = error.format_message() if isinstance(error, click.ClickException) else str(error)
            # This status tells a supervisor that another process would fail in the same way.
            is_misuse = isinstance(error, ConfigurationError | click.UsageError)
            status = MISUSE if is_misuse and given["supervisor"] else FAILURE
            raise CommandError(one_line(text), returncode=status) from error
        self.stdout.write(f"Processed {count} message(s).")


def _worker_options(given: Mapping[str, Any]) -> WorkerOptions:
    is_supervised = any(given[name] for name in ("processes", "max_memory", "reload"))
    words = _words(given if is_supervised else {**given, "max_messages": None})
    options = WorkerOptions(**worker.make_context("babelqueue_worker", [*words]).params)
    options.idle_timeout = given["timeout"]
    if not is_supervised:
        options.stop_after = given["max_messages"]
        if options.http_port is None:
            options.log_format = given["log_format"]  # Unless asked, `LOGGING` alone decides.
    return options


def _words(given: Mapping[str, Any]) -> Iterator[str]:
    """The options as a command line, so that click checks them as it does for `worker`."""
    for name, option in _OPTIONS.items():
        if (value := given[name]) is None:
            continue
        if option.is_flag:
            yield from option.opts[:1] if value else ()
        else:
            values = value if option.multiple and not isinstance(value, str) else [value]
            yield from (f"{option.opts[0]}={each}" for each in values)
