"""The options, output and exit status of `python -m conformance`."""

import json
import os
from pathlib import Path

import click

from conformance import manifest, results
from conformance.live_redis import LiveRedis
from conformance.runner import run

KNOWN_GAPS = Path(__file__).parent.parent / "conformance-known-gaps.json"


@click.command()
@click.option("--suite", type=Path, default=manifest.OUR_SUITE, help="A folder with manifest.json.")
@click.option("--out", type=Path, default="results.json", help="Where to write the results.")
@click.option("--gaps", type=Path, default=KNOWN_GAPS, help="The cases that are known to fail.")
@click.option("--redis", envvar="BQ_REDIS_URL", metavar="URL", help="Default: start a server.")
def main(suite: Path, out: Path, gaps: Path, redis: str | None) -> None:
    """Run a conformance suite. Exits with 1 on an unexpected result, and 2 if it cannot run."""
    try:
        loaded, known_gaps = manifest.load(suite), results.read_gaps(gaps)
        with LiveRedis(redis, required=bool(os.environ.get("BQ_REQUIRE_REDIS"))) as server:
            sections = run(loaded.cases, server)
        out.write_text(json.dumps(results.document(loaded.version, sections), indent=2) + "\n")
    except (manifest.SuiteError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
    unexpected = list(results.unexpected(sections, known_gaps))
    click.echo("\n".join([*unexpected, *results.table(sections)]))
    raise SystemExit(1 if unexpected else 0)
