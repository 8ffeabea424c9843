"""`babelqueue job`."""

from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect

if TYPE_CHECKING:
    from babelqueue.admin.jobs import JobStatus

_TIMES = ("enqueued_at", "started_at", "finished_at")

_one_job = options.together(
    click.argument("id"),
    options.url_option,
    options.state_option,
    click.option("--subscriber", metavar="NAME", help="For a message that has subscribers."),
    options.json_option,
)


@click.group()
def job() -> None:
    """See or cancel a job whose handler has track=True.

    \b
    Example:
      babelqueue job show 0b0f7c2e-5c1d-4a39-9d0b-6f3f1d1a7e55
    """


@job.command()
@_one_job
def show(id: str, subscriber: str | None, as_json: bool, **broker: Any) -> None:
    """Show a job's state, attempts, progress and error.

    \b
    Example:
      babelqueue job show 0b0f7c2e-5c1d-4a39-9d0b-6f3f1d1a7e55
    """
    from babelqueue.admin.jobs import job_status

    with connect(**broker, needs_state="a job's status") as app:
        status = job_status(app, id, subscriber)
    if status.state == "unknown":
        raise click.ClickException(
            f"job {id!r} has no status: it is not tracked, or its record has expired; "
            "look for its message with 'babelqueue inspect'"
        )
    fields = _fields_of(status)
    if as_json:
        output.show_json(fields)
        return
    if progress := status.progress:
        total = "" if progress.total is None else f" of {progress.total:,.12g}"
        fields["progress"] = f"{progress.done:,.12g}{total} {progress.message}".rstrip()
    output.show_fields(fields | {name: output.moment(fields[name]) for name in _TIMES})


@job.command()
@_one_job
def cancel(id: str, subscriber: str | None, as_json: bool, **broker: Any) -> None:
    """Keep a waiting job from starting, or ask a running one to stop.

    \b
    Example:
      babelqueue job cancel 0b0f7c2e-5c1d-4a39-9d0b-6f3f1d1a7e55
    """
    from babelqueue.admin.jobs import cancel_job, job_status

    with connect(**broker, needs_state="cancelling a job") as app:
        is_cancelled = cancel_job(app, id, subscriber)
        state = job_status(app, id, subscriber).state
    if state == "unknown":
        raise click.ClickException(
            f"job {id!r} has no status, so check the id; if there is such a job, it is skipped "
            "only if its handler has track=True"
        )
    if not is_cancelled:
        raise click.ClickException(f"job {id!r} has already {state}")
    sentence = f"Cancelled {id}" if state == "cancelled" else f"Asked {id} to stop; it is {state}"
    output.report(as_json, {"id": id, "state": state}, sentence)


def _fields_of(status: "JobStatus") -> dict[str, Any]:
    from msgspec.structs import asdict

    fields = asdict(status)
    times = {name: fields[name] and round(fields[name].timestamp() * 1000) for name in _TIMES}
    return fields | times | {"progress": status.progress and asdict(status.progress)}
