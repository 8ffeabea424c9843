"""The `babelqueue` command. Commands import the library when they run, so that --help is quick."""

import sys

import click

from babelqueue import __version__
from babelqueue.cli import output
from babelqueue.cli.commands.config import config
from babelqueue.cli.commands.dashboard import dashboard
from babelqueue.cli.commands.dead import dead
from babelqueue.cli.commands.exec import exec_
from babelqueue.cli.commands.health import health
from babelqueue.cli.commands.job import job
from babelqueue.cli.commands.maintain import backup, maintain
from babelqueue.cli.commands.peek import inspect, peek
from babelqueue.cli.commands.pop import ack, pop, release
from babelqueue.cli.commands.publish import publish
from babelqueue.cli.commands.purge import purge
from babelqueue.cli.commands.queues import pause, queues, resume
from babelqueue.cli.commands.reinject import reinject
from babelqueue.cli.commands.relay import relay
from babelqueue.cli.commands.schedules import schedules
from babelqueue.cli.commands.setup import setup
from babelqueue.cli.commands.stats import size, stats
from babelqueue.cli.commands.stranded import stranded
from babelqueue.cli.commands.validate import validate
from babelqueue.cli.commands.worker import worker
from babelqueue.cli.commands.workers import workers
from babelqueue.cli.errors import OneLineErrors


@click.group(
    cls=OneLineErrors,
    commands=[
        *(publish, validate),
        *(worker, exec_, relay, reinject, schedules),
        *(stats, size, health, peek, inspect),
        *(queues, workers, pause, resume, job, dashboard),
        *(pop, ack, release, dead),
        *(setup, purge, stranded, maintain, backup, config),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Exchange jobs with services in any language, over the broker you already run.

    \b
    Example:
      babelqueue publish urn:shop:orders:created '{"order_id": 7}'
      babelqueue worker shop:app --burst
      babelqueue dead summary
    """
    if sys.stdout is None and context.invoked_subcommand == "pop":
        raise click.ClickException("standard output is closed, so the message would be lost")
    output.discard_closed_streams()
