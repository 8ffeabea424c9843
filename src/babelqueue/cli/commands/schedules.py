"""`babelqueue schedules`."""

from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from babelqueue.admin.text import period
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect

if TYPE_CHECKING:
    from babelqueue.admin.schedules import ScheduleInfo

_common = options.together(options.url_option, options.state_option, options.json_option)


@click.group(invoke_without_command=True)
@_common
@click.pass_context
def schedules(context: click.Context, url: str, state: str | None, as_json: bool) -> None:
    """List the schedules, with their last and next runs.

    \b
    Example:
      babelqueue schedules
      babelqueue schedules run nightly-report
    """
    if context.invoked_subcommand:
        if ParameterSource.COMMANDLINE in map(context.get_parameter_source, context.params):
            raise click.UsageError("put the options after `run`")
        return
    from msgspec.structs import asdict

    from babelqueue.admin.schedules import list_schedules

    with connect(url, state=state) as app:
        found = list_schedules(app)
    if as_json:
        output.show_json_array(map(asdict, found))
        return
    headings = "Name", "Queue", "URN", "When", "Last run", "Next run"
    none = "No schedules. Each is listed once a worker that has it starts."
    output.show_rows(headings, map(_row, found), folding=("URN", "When"), none=none)


@schedules.command()
@click.argument("name")
@click.option("--queue", metavar="NAME", help="If several queues have a schedule of this name.")
@_common
def run(name: str, queue: str | None, url: str, state: str | None, as_json: bool) -> None:
    """Publish a schedule's message now. Its ticks go on as before.

    \b
    Example:
      babelqueue schedules run nightly-report
    """
    from babelqueue.admin.schedules import run_schedule

    with connect(url, state=state) as app:
        run_id = run_schedule(app, name, queue)
    output.report(as_json, {"name": name, "id": run_id}, f"Published {name} as {run_id}")


def _row(info: "ScheduleInfo") -> list[output.Cell]:
    when = f"{info.cron} {info.tz}" if info.every is None else f"every {period(info.every)}"
    idle = f"no worker for {output.age(info.seen_at)}", "yellow"
    upcoming = output.moment(info.next_at) if info.is_active else idle
    return [info.name, info.queue, info.urn, when, output.moment(info.last_at), upcoming]
