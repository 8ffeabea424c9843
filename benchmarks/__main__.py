"""The command that runs the benchmarks."""

import time
from pathlib import Path

import click
import pytest

from benchmarks import report, table
from benchmarks.brokers import stop_shared_servers
from benchmarks.measuring import Row, forget_runs
from benchmarks.peers import CACHE, ROOT
from benchmarks.results import Result, Results
from benchmarks.rows import AREAS


@click.command()
@click.argument("filters", nargs=-1)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option(
    "--results",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    default=CACHE / "benchmarks.json",
    help="Where the figures are kept.  [default: .cache/benchmarks.json]",
)
@click.option("--report", "reporting", is_flag=True, help="Only write them into the docs.")
def main(filters: tuple[str, ...], rounds: int, path: Path, reporting: bool) -> None:
    """Measure the rows whose titles contain any of FILTERS, or all rows.

    Each row replaces its earlier figures in the results file as soon as it is done.

    \b
    Examples:
      python -m benchmarks sqlite "vs Celery" --rounds 1
      python -m benchmarks --report
    """
    results = Results(path)
    if not reporting:
        _measure(_select(filters), rounds, results)
        return
    try:
        report.write(results, ROOT / "docs")
    except KeyError as missing:
        raise click.UsageError(f"{path} has no figures for {missing}; measure it first") from None


def _select(filters: tuple[str, ...]) -> list[list[Row]]:
    areas = [
        [row for row in rows if any(text in row.title for text in filters or [""])]
        for rows in AREAS.values()
    ]
    if not any(areas):
        titles = [row.title for rows in AREAS.values() for row in rows]
        raise click.UsageError("\n".join(["no row matches. They are:", *titles]))
    return areas


def _measure(areas: list[list[Row]], rounds: int, results: Results) -> None:
    failures = []
    click.echo(table.HEADER)
    for rows in areas:
        try:
            for row in rows:
                result = _result(row, rounds)
                results.record(row, result)
                click.echo(table.line(row, result))
                if "error" in result:
                    failures.append(f"{row.title}: {result['error']}")
        finally:
            stop_shared_servers()  # Even an idle server would disturb the next area's timings.
            forget_runs()  # A comparison needs figures from the same minute.
    if failures:
        raise click.ClickException("\n".join(["these rows failed:", *failures]))


def _result(row: Row, rounds: int) -> Result:
    started = time.monotonic()
    try:
        result: Result = row.measure(rounds)
    # The test servers call pytest.skip or pytest.fail if they are not installed.
    except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    return result | {"rounds": rounds, "seconds": round(time.monotonic() - started, 1)}


if __name__ == "__main__":
    main()
