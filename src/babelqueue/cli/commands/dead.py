"""`babelqueue dead`."""

import sys
from collections import Counter
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.commands.maintain import report_deletion
from babelqueue.cli.output import age
from babelqueue.exceptions import MessageNotFoundError, TransportError

if TYPE_CHECKING:
    from babelqueue.cli.dead_letters import Selection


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
    from babelqueue.cli.dead_letters import cause_of, fields_of, id_of, opened

    with (
        opened(**choice) as letters,
        closing(
            letters.read(quietly=as_json or not 0 < limit < output.MOST_DRAWN_ROWS)
        ) as selected,
    ):
        listed = islice(selected, limit or None)
        if as_json:
            output.show_json_array(map(fields_of, listed))
            return
        rows = (
            (id_of(it), (it.urn, "cyan"), age(it.failed_at), cause_of(it) or it.reason)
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
    from babelqueue.cli.dead_letters import fields_of, opened
    from babelqueue.cli.message_output import body_fields, show_message

    if raw and as_json:
        raise click.UsageError("give --raw or --json, not both")
    ids = () if message_id is None else [message_id]
    with opened(ids=ids, **choice) as letters, closing(letters.read()) as selected:
        letter = next(selected, None)
    letters.selection.need_every_id(letters.queue)
    if letter is None:
        raise MessageNotFoundError(letters.none_match)
    if not raw:
        show_message(fields_of(letter) | body_fields(letter.body), as_json)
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
    from babelqueue.cli.dead_letters import grouped, opened

    with opened(**choice) as letters:
        groups = grouped(letters.read())
    if as_json:
        output.show_json(groups)
        return
    rows = (
        (it["count"], (it["urn"], "cyan"), it["reason"], age(it["last_failed_at"]), it["error"])
        for it in groups
    )
    headings = ["Count", "URN", "Reason", "Last", "Error"]
    output.show_rows(headings, rows, folding=["URN", "Error"], none=letters.none_match)


@dead.command()
@_changing
@click.option("--to", metavar="QUEUE", help="Default: the queue where each one failed.")
@options.count_option("--max", "most", help="Stop after this many.")
@click.option("--bypass", is_flag=True, help="Mark them as replays, for handlers to skip effects.")
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)
def redrive(
    everything: bool,
    dry_run: bool,
    to: str | None,
    most: int | None,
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
    from babelqueue.cli.dead_letters import opened
    from babelqueue.redrive import NOT_SELECTED, UNREADABLE, iter_redrive

    moved: Counter[str] = Counter()
    left: Counter[str] = Counter()
    with opened(**choice) as letters:
        _need_a_choice(letters.selection, everything)
        items = iter_redrive(
            letters.app.transport,
            letters.queue,
            to_queue=to,
            max=most or 0,
            dry_run=dry_run,
            where=letters.selection.matches,
            bypass=bypass,
        )
        with closing(items), output.progress("Redriving", letters.size()) as advance:
            try:
                for item in items:
                    advance(1)
                    if item.redriven or (dry_run and item.to):
                        moved[item.to] += 1
                    elif item.why_skipped != NOT_SELECTED:
                        left[item.why_skipped.partition(":")[0]] += 1
            except TransportError as error:
                raise TransportError(f"{error}; {moved.total():,} redriven before that") from None
    outcome = {"queue": letters.queue, "messages": moved.total(), "dry_run": dry_run}
    verb, count = "Would redrive" if dry_run else "Redrove", moved.total()
    sentence = f"{verb} {output.plural(count, 'dead letter')} from {letters.queue}"
    destinations = f" to {', '.join(moved)}" if moved else ""
    with output.optional():
        output.report(as_json, outcome | {"to": moved, "left": left}, sentence + destinations)
        for why in () if as_json else left:
            output.say(f"Left {left[why]:,}: {why}")
    if count != most:
        letters.selection.need_every_id(letters.queue)
    if left and letters.selection.ids:
        raise click.ClickException("not every dead letter that you named can be redriven")
    if refused := left.total() - left[UNREADABLE]:
        raise click.ClickException(f"{output.plural(refused, 'dead letter')} cannot be redriven")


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
    from babelqueue.cli.dead_letters import opened

    with opened(**choice) as letters:
        _need_a_choice(letters.selection, everything)
        if yes and not dry_run and not letters.selection.ids:
            count = letters.delete(None)
        else:
            count = letters.count()
            letters.selection.need_every_id(letters.queue)
            if count and not dry_run:
                if not yes:
                    doomed = output.plural(count, "dead letter")
                    output.confirm(f"Delete {doomed} from {letters.queue!r}?")
                count = letters.delete(count)
    report_deletion(letters.queue, count, "dead letter", dry_run, as_json)


def _need_a_choice(selection: "Selection", everything: bool) -> None:
    if selection.is_everything() != everything:
        raise click.UsageError("choose the dead letters either by ids and filters, or with --all")
