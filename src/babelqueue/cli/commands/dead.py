"""`babelqueue dead`."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from babelqueue.admin.text import plural
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect
from babelqueue.cli.errors import with_remedy

if TYPE_CHECKING:
    from babelqueue.admin.dead_letters import DeadLetters, Selection
    from babelqueue.redrive import DeadLetter


_FIELDS = (
    *("urn", "trace_id", "original_queue", "reason", "attempts", "failed_at"),
    *("exception", "error", "traceback"),
)
_GROUP_FIELDS = (
    *("count", "urn", "reason", "error", "example_id"),
    *("first_failed_at", "last_failed_at"),
)


def _not_blank(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable must not select every dead letter.
    if text is not None and not text.strip():
        raise click.BadParameter("it is blank")
    return text


_selecting = options.together(
    options.one_queue,
    options.dead_letter_queue_option,
    click.option("--urn", metavar="URN", help="Only this URN; * matches anything."),
    click.option("--reason", metavar="WORD", help="failed, unknown_urn, poison, and so on."),
    click.option(
        "--error", metavar="TEXT", callback=_not_blank, help="Only errors that hold this."
    ),
    options.duration_option("--older-than", help="Only those that failed this long ago: 2h, 7d."),
    options.duration_option("--newer-than", help="Only those that failed since."),
)
_changing = options.together(
    click.argument("ids", metavar="[ID]...", nargs=-1),
    _selecting,
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
    options.dry_run_option,
)


@click.group()
def dead() -> None:
    """See why messages failed, then redrive or delete them.

    --queue names the work queue, not its dead-letter queue.

    \b
    Example:
      babelqueue dead summary --queue orders
    """


@dead.command("list")
@_selecting
@options.limit_option
def list_(limit: int, as_json: bool, **choice: Any) -> None:
    """List dead letters, the oldest first.

    \b
    Example:
      babelqueue dead list --queue orders --error timeout --newer-than 2h
    """
    from babelqueue.admin.grouping import cause_of, id_of

    quietly = as_json or not 0 < limit < output.MOST_DRAWN_ROWS
    with _opened(**choice) as letters, closing(_read(letters, quietly)) as selected:
        listed = islice(selected, limit or None)
        if as_json:
            output.show_json_array(map(_fields_of, listed))
            return
        rows = (
            (id_of(it), (it.urn, "cyan"), output.age(it.failed_at), cause_of(it) or it.reason)
            for it in listed
        )
        headings = ["Id", "URN", "Age", "Error"]
        output.show_rows(headings, rows, folding=["URN", "Error"], none=letters.none_match)
        if next(selected, None):
            output.note("There are more: raise --limit, or see 'babelqueue dead summary'")


@dead.command()
@click.argument("message_id", metavar="[ID]", required=False)
@_selecting
@click.option("--raw", is_flag=True, help="Print only the body; for poison, its original bytes.")
def show(message_id: str | None, raw: bool, as_json: bool, **choice: Any) -> None:
    """Show a dead letter with its traceback: that ID, or the first that matches.

    \b
    Example:
      babelqueue dead show --queue orders --reason poison --raw > body.bin
    """
    from babelqueue.cli.message_output import body_fields, show_message

    if raw and as_json:
        raise click.UsageError("give --raw or --json, not both")
    ids = () if message_id is None else [message_id]
    with _opened(ids=ids, **choice) as letters, output.progress("Reading") as advance:
        letter = letters.first(advance)
    if not raw:
        show_message(_fields_of(letter) | body_fields(letter.body), as_json)
    elif sys.stdout.isatty():
        output.say(letter.body.decode(errors="backslashreplace"))
    else:
        click.echo(letter.body, nl=False)


@dead.command()
@_selecting
def summary(as_json: bool, **choice: Any) -> None:
    """Count dead letters by URN and error.

    \b
    Example:
      babelqueue dead summary --queue orders --newer-than 1d
    """
    with _opened(**choice) as letters, output.progress("Reading") as advance:
        groups = letters.summary(advance)
    if as_json:
        output.show_json([{name: getattr(it, name) for name in _GROUP_FIELDS} for it in groups])
        return
    rows = (
        (it.count, (it.urn, "cyan"), it.reason, output.age(it.last_failed_at), it.error)
        for it in groups
    )
    headings = ["Count", "URN", "Reason", "Last", "Error"]
    output.show_rows(headings, rows, folding=["URN", "Error"], none=letters.none_match)


@dead.command()
@_changing
@options.state_option
@click.option("--to", metavar="QUEUE", help="Default: the queue where each one failed.")
@options.count_option("--max", "at_most", help="Stop after this many.")
@click.option("--bypass", is_flag=True, help="Mark them as replays, for handlers to skip effects.")
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)
def redrive(
    everything: bool,
    dry_run: bool,
    to: str | None,
    at_most: int | None,
    bypass: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Send dead letters back to work, with no attempts used.

    Choose them by ID, by filter or with --all. Poison stays where it is.

    \b
    Example:
      babelqueue dead redrive --queue orders --error timeout --max 100 --dry-run
    """
    with _opened(**choice) as letters:
        _require_a_selection(letters.selection, everything)
        with output.progress("Redriving", letters.queue_size()) as advance:
            done = letters.redrive(
                to_queue=to, at_most=at_most, bypass=bypass, dry_run=dry_run, on_progress=advance
            )
    moved, left = done.moved, done.left
    outcome = {"queue": letters.queue, "messages": moved.total(), "dry_run": dry_run}
    verb, count = "Would redrive" if dry_run else "Redrove", moved.total()
    sentence = f"{verb} {plural(count, 'dead letter')} from {letters.queue}"
    destinations = f" to {', '.join(moved)}" if moved else ""
    with output.optional():
        output.report(as_json, outcome | {"to": moved, "left": left}, sentence + destinations)
        for why in () if as_json else left:
            output.say(f"Left {left[why]:,}: {why}")
    if count != at_most:
        letters.selection.require_every_id(letters.queue)
    if left and letters.selection.ids:
        raise click.ClickException("not every dead letter that you named can be redriven")
    if done.refused:
        raise click.ClickException(f"{plural(done.refused, 'dead letter')} cannot be redriven")


@dead.command()
@_changing
@options.yes_option
def purge(everything: bool, dry_run: bool, yes: bool, as_json: bool, **choice: Any) -> None:
    """Delete dead letters for good.

    Choose them by ID, by filter or with --all.

    \b
    Example:
      babelqueue dead purge --queue orders --older-than 30d
    """
    with _opened(**choice) as letters:
        _require_a_selection(letters.selection, everything)
        count = None
        if dry_run or not yes or letters.selection.ids:
            with output.progress("Reading") as advance:
                count = letters.count(advance)
            if count and not (dry_run or yes):
                output.confirm(f"Delete {plural(count, 'dead letter')} from {letters.queue!r}?")
        if count is None or (count and not dry_run):
            with output.progress("Deleting", count) as advance:
                count = letters.delete(count, advance)
    output.report_deletion(letters.queue, count, "dead letter", dry_run, as_json)


@contextmanager
def _opened(
    url: str, queue: str, dead_letter_queue: str | None, state: str | None = None, **filters: Any
) -> Iterator["DeadLetters"]:
    from babelqueue.admin.dead_letters import DeadLetters, Selection
    from babelqueue.admin.reading import OwnDeadLetterQueueError

    with (
        connect(url, queue=queue, dead_letter_queue=dead_letter_queue, state=state) as app,
        with_remedy(OwnDeadLetterQueueError, "check --dead-letter-queue"),
    ):
        yield DeadLetters(app, queue, Selection(**filters))


def _read(letters: "DeadLetters", quietly: bool) -> Generator["DeadLetter", None, None]:
    with output.progress("Reading", hidden=quietly) as advance:
        yield from letters.read(advance)


def _fields_of(letter: "DeadLetter") -> dict[str, Any]:
    from babelqueue.admin.grouping import id_of

    return {"id": id_of(letter)} | {name: getattr(letter, name) for name in _FIELDS}


def _require_a_selection(selection: "Selection", everything: bool) -> None:
    if selection.is_everything() != everything:
        raise click.UsageError("choose the dead letters either by ids and filters, or with --all")
