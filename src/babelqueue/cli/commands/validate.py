"""`babelqueue validate`."""

import io
from collections.abc import Iterator

import click

from babelqueue.cli import options, output
from babelqueue.cli.errors import FAILURE
from babelqueue.exceptions import InvalidPayloadError

_MOST_LISTED = 1_000


@click.command()
@click.argument("file", metavar="F", type=click.File("rb"))
@options.one_queue
def validate(file: io.BufferedIOBase, url: str, queue: str, as_json: bool) -> None:
    """Say whether bodies are valid envelopes, and if not, why.

    F is JSON Lines, a JSON array or one envelope; - is standard input. Bodies must also fit the
    broker's limits, but it is not contacted. The status is 1 if any is invalid.

    \b
    Example:
      babelqueue validate envelopes.jsonl
    """
    valid = invalid = 0
    problems: list[dict[str, object]] = []
    with output.progress("Checking") as advance:
        for line, problem in _problems_by_line(file, url, queue):
            advance(1)
            valid += not problem
            invalid += bool(problem)
            if problem and invalid <= _MOST_LISTED:
                problems.append({"line": line, "problem": problem})
    if not valid + invalid:
        raise click.ClickException("there is nothing to validate: the file has no bodies")
    for it in () if as_json else problems:
        output.say(f"line {it['line']}: {it['problem']}")
    unlisted = f" (the first {_MOST_LISTED:,} are listed)" if invalid > _MOST_LISTED else ""
    outcome = {"valid": valid, "invalid": invalid, "problems": problems}
    output.report(as_json, outcome, f"{valid:,} valid, {invalid:,} invalid{unlisted}")
    if invalid:
        raise click.exceptions.Exit(FAILURE)


def _problems_by_line(file: io.BufferedIOBase, url: str, queue: str) -> Iterator[tuple[int, str]]:
    """Each body's line, and its problem or ""."""
    from babelqueue import BabelQueue
    from babelqueue.cli.publishing.json_files import BadLineError, Records
    from babelqueue.cli.publishing.sending import FromEnvelopes

    with BabelQueue(url, queue=queue) as app:
        make = FromEnvelopes(app, {}).make
        try:
            for line, text in Records(file):
                try:
                    make(text)
                except InvalidPayloadError as error:
                    yield line, str(error)
                else:
                    yield line, ""
        except BadLineError as error:
            yield error.line, f"{error.problem}; the rest of the file was not read"
