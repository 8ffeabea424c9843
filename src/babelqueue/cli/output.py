"""Tables, JSON, progress and questions. rich loads only when something is drawn."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import click

from babelqueue.admin.text import duration, plural
from babelqueue.cli.escaping import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

Cell = str | int | tuple[str, str] | None
"""A pair is text and its style. None is what the broker or the message does not say."""

UNKNOWN = "-"
_UNFOLDED_WIDTH = 10_000
MOST_DRAWN_ROWS = 200


def discard_closed_streams() -> None:
    """After `>&-` or `2>&-`, Python has None for the stream."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            _discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))


@contextmanager
def optional(failure: type[OSError] = OSError) -> Iterator[None]:
    """Ignore a failure to print about finished work, which a script might otherwise repeat."""
    try:
        yield
    except failure as error:
        _discard(sys.stdout.fileno())  # or Python would fail on what is buffered, as it exits
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                note(f"Done, but the outcome could not be printed: {error}")


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.set_inheritable(descriptor, True)


def console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _UNFOLDED_WIDTH)


def draw(picture: "RenderableType") -> None:
    screen = console()
    with screen.capture() as drawn:
        screen.print(picture)
    _echo("\n".join(line.rstrip(" ") for line in drawn.get().splitlines()))


def show_rows(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, folding: Sequence[str], none: str
) -> None:
    """As a table, or as plain columns if there are many: rich is slow, and holds them all."""
    rows = iter(rows)
    first = list(islice(rows, MOST_DRAWN_ROWS))
    if not first:
        say(none)
    elif len(first) < MOST_DRAWN_ROWS:
        draw(table(headings, first, folding=folding))
    else:
        widths = [max(len(_plain(it)) for it in cells) for cells in zip(*first, strict=True)]
        for row in chain([headings], first, rows):
            _echo("  ".join(map(str.ljust, map(_plain, row), widths)).rstrip(" "))


def table(
    headings: Sequence[str], rows: Sequence[Sequence[Cell]], *, folding: Sequence[str] = ()
) -> "Table":
    """In a narrow terminal the `folding` columns give way, so that ids stay whole."""
    from rich import box
    from rich.table import Table

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for at, heading in enumerate(headings):
        is_number = any(isinstance(row[at], int) for row in rows)
        drawn.add_column(
            heading,
            justify="right" if is_number else "left",
            no_wrap=heading not in folding,
            overflow="fold",
        )
    for row in rows:
        drawn.add_row(*map(_text, row))
    return drawn


def _text(cell: Cell) -> "Text":
    from rich.text import Text

    style = cell[1] if isinstance(cell, tuple) else "dim" if cell is None else ""
    return Text(_plain(cell), style)


def _plain(cell: Cell) -> str:
    if cell is None:
        return UNKNOWN
    if isinstance(cell, int):
        return f"{cell:,}"
    return printable(cell if isinstance(cell, str) else cell[0])


def _echo(text: str) -> None:
    """Characters that the output's encoding lacks are written as escapes."""
    encoding = sys.stdout.encoding
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def say(line: str) -> None:
    _echo(printable(line))


def note(line: str) -> None:
    """On standard error, so that it stays out of what a script reads."""
    click.secho(printable(line), err=True, dim=True)


def show_fields(fields: Mapping[str, Any]) -> None:
    """One a line, never folded, so that a value can be copied. Empty ones are left out."""
    known = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, known)) + 2
    for name, value in known.items():
        lines = map(printable, str(value).rstrip("\n").split("\n"))
        label = click.style(printable(name.replace("_", " ")).ljust(width), bold=True)
        _echo(label + f"\n{'':{width}}".join(lines))


def show_json(value: object) -> None:
    import json

    click.echo(json.dumps(value))


def show_json_array(values: Iterable[object]) -> None:
    """Writes each value as it comes, so that a long array uses no memory."""
    import json

    opening = "["
    for value in values:
        sys.stdout.write(opening + json.dumps(value))
        opening = ",\n"
    click.echo("[]" if opening == "[" else "]")


def report(as_json: bool, outcome: object, sentence: str) -> None:
    with optional(BrokenPipeError):
        if as_json:
            show_json(outcome)
        else:
            say(sentence)


def report_deletion(queue: str, count: int, noun: str, dry_run: bool, as_json: bool) -> None:
    outcome = {"queue": queue, "messages": count, "dry_run": dry_run}
    verb = "Would delete" if dry_run else "Deleted"
    report(as_json, outcome, f"{verb} {plural(count, noun)} from {queue}")


def warn_of(risks: Iterable[str]) -> None:
    for risk in risks:
        note(f"Warning: {risk}")


def confirm(question: str) -> None:
    try:
        agreed = click.confirm(printable(question), err=True)
    except click.Abort:
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise click.ClickException("nothing was changed; answer y, or give --yes")


@contextmanager
def progress(
    doing: str, total: int | None = None, *, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how many more are done. It draws only on a terminal."""
    if hidden or not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    done = TextColumn("{task.completed:,}" + (f" of {total:,}" if total else ""))
    columns = doing, BarColumn(), done, TimeElapsedColumn()
    screen = Console(stderr=True)
    with Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=total)
        yield lambda count: bar.advance(task, count)


def age(milliseconds: int | None) -> str | None:
    from babelqueue.envelope.rules import INT64_MAX

    if milliseconds is None or abs(milliseconds) > INT64_MAX:
        return None
    return duration(time.time() - milliseconds / 1000)


def moment(milliseconds: int | None) -> str | None:
    from datetime import UTC, datetime

    if milliseconds is None:
        return None
    try:
        return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):
        return str(milliseconds)
