"""`babelqueue queues`, `pause` and `resume`."""

from typing import TYPE_CHECKING, Any

import click

from babelqueue.admin.text import brief_duration
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, note_unlisted_queues
from babelqueue.cli.errors import one_line
from babelqueue.exceptions import TransportError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.admin.history import Totals
    from babelqueue.admin.queues import KnownQueue

Row = dict[str, Any]

_TOTALS = ("handled", "failed", "mean_wait", "mean_run")
_STATES: dict[bool | None, output.Cell] = {True: ("paused", "yellow"), False: "active", None: None}

_pausing = options.together(
    options.url_option, options.state_option, options.queues_option, options.json_option
)


@click.command()
@options.url_option
@options.state_option
@click.option(
    "--span",
    type=click.Choice(["hour", "day"]),
    default="hour",
    show_default=True,
    help="How far back the counts go.",
)
@click.option("--by-urn", is_flag=True, help="Add a row for each URN.")
@click.option("--forget", metavar="QUEUE", help="Stop watching a queue that has no more workers.")
@options.json_option
def queues(span: str, by_urn: bool, forget: str | None, as_json: bool, **broker: Any) -> None:
    """List the known queues, with their workers and what those have handled.

    Wait and Run are means. For the messages that are in each queue now, see 'stats'.

    \b
    Example:
      babelqueue queues --span day --by-urn
    """
    from babelqueue.admin.queues import existing_queues, forget_queue
    from babelqueue.admin.workers import list_workers

    with connect(**broker) as app:
        if forget is not None:
            if not forget_queue(app, forget):
                raise click.ClickException(f"no worker has reported a queue {forget!r}")
            output.report(as_json, {"forgotten": forget}, f"Forgot {forget}")
            return
        known = existing_queues(app)
        has_store = all(queue.is_paused is not None for queue in known)
        alive = [worker for worker in list_workers(app) if worker.is_alive] if has_store else []
        rows = [
            {
                "queue": queue.name,
                "dead_letter_queue": queue.dead_letter_queue,
                "paused": queue.is_paused,
                "workers": sum(queue.name in it.queues for it in alive) if has_store else None,
            }
            | _history(app, queue, span)
            for queue in known
        ]
        if as_json:
            output.show_json(rows)
            return
        _draw(rows, by_urn)
        if not has_store:
            output.note(f"{output.UNKNOWN} needs the workers' state store; {_store_advice(app)}")
        note_unlisted_queues(app, known)


@click.command()
@_pausing
def pause(queues: tuple[str, ...], as_json: bool, **broker: Any) -> None:
    """Stop workers from starting a queue's jobs, until 'resume'.

    It takes effect within two seconds. Running jobs finish, and publishing carries on. Other SDKs'
    workers are not paused.

    \b
    Example:
      babelqueue pause --queue orders
    """
    _set_paused(queues, True, as_json, broker)


@click.command()
@_pausing
def resume(queues: tuple[str, ...], as_json: bool, **broker: Any) -> None:
    """Let workers start a paused queue's jobs again.

    \b
    Example:
      babelqueue resume --queue orders
    """
    _set_paused(queues, False, as_json, broker)


def _set_paused(names: tuple[str, ...], is_paused: bool, as_json: bool, broker: Row) -> None:
    from babelqueue.admin.queues import known_queues

    with connect(**broker, needs_state="pausing") as app:
        before = known_queues(app, names)
        for queue in before:
            (app.pause if is_paused else app.resume)(queue.name)
    if as_json:
        outcome = [
            {"queue": it.name, "paused": is_paused, "was_paused": it.is_paused} for it in before
        ]
        output.show_json(outcome)
    for queue in before:
        if not as_json:
            unchanged = f"{queue.name} was {'already' if is_paused else 'not'} paused"
            changed = f"{'Paused' if is_paused else 'Resumed'} {queue.name}"
            output.say(unchanged if queue.is_paused == is_paused else changed)
        if is_paused and not queue.report:
            output.note(f"No worker has reported on {queue.name}; check the name, and --state")


def _store_advice(app: "BabelQueue") -> str:
    try:
        if app.features.optional_state():
            app.paused_queues()
    except TransportError as error:
        return one_line(str(error))
    return "see --state"


def _history(app: "BabelQueue", queue: "KnownQueue", span: str) -> Row:
    from babelqueue.admin.history import read_history

    if queue.is_paused is None:
        return dict.fromkeys((*_TOTALS, "urns"))
    history = read_history(app, queue.name, span)
    urns = [{"urn": urn or None} | _fields(totals) for urn, totals in history.by_urn.items()]
    return _fields(history.totals) | {"urns": urns}


def _fields(totals: "Totals") -> Row:
    return {name: getattr(totals, name) for name in _TOTALS}


def _draw(queues: list[Row], by_urn: bool) -> None:
    def totals(it: Row) -> list[output.Cell]:
        means = brief_duration(it["mean_wait"]), brief_duration(it["mean_run"])
        return [it["handled"], it["failed"], *means]

    rows: list[list[output.Cell]] = []
    for it in queues:
        rows.append([(it["queue"], "cyan"), _STATES[it["paused"]], it["workers"], *totals(it)])
        for urn in it["urns"] or () if by_urn else ():
            rows.append([f"  {urn['urn'] or '(other)'}", "", "", *totals(urn)])
    headings = ["Queue", "State", "Workers", "Handled", "Failed", "Wait", "Run"]
    output.show_rows(headings, rows, folding=["Queue"], none="")
