"""`babelqueue stats` and `size`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from babelqueue.admin.text import duration
from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, note_unlisted_queues, queues_to_watch
from babelqueue.cli.errors import one_line
from babelqueue.exceptions import TransportError

if TYPE_CHECKING:
    from rich.table import Table

    from babelqueue.admin.stats import StatsHistory


Sample = dict[str, Any]

_STATES = ("ready", "delayed", "in-flight", "dead")
_BARS = "▁▂▃▄▅▆▇█"


@click.command()
@options.url_option
@options.state_option
@options.any_queues_option
@options.dead_letter_queue_option
@click.option("--watch", is_flag=True, help="Keep it live, with rates and a trend, until Ctrl-C.")
@options.duration_option("--interval", default="1s", help="Between the readings of --watch.")
@options.json_option
def stats(
    queues: tuple[str, ...], watch: bool, interval: float, as_json: bool, **broker: Any
) -> None:
    """Count ready, delayed, in-flight and dead messages.

    On Kafka, ready is the consumer group's lag. A dash is what the broker cannot tell.

    \b
    Example:
      babelqueue stats --queue orders --queue emails --watch
    """
    from msgspec.structs import asdict

    from babelqueue.admin.queues import known_queues
    from babelqueue.admin.stats import OVERDUE_ADVICE, StatsHistory, queue_stats

    if not interval:
        raise click.UsageError("--interval must be above 0")
    with connect(**broker) as app:
        queues = tuple(queues_to_watch(app, queues))
        samples = [{"queue": name} | asdict(it) for name, it in queue_stats(app, queues).items()]
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(_readings(StatsHistory(app, queues), interval), as_json)
            return
        known = known_queues(app, [it["queue"] for it in samples])
        if not (queues or as_json):
            note_unlisted_queues(app, known)
    if as_json:
        output.show_json(
            [it | {"paused": queue.is_paused} for it, queue in zip(samples, known, strict=True)]
        )
        return
    output.draw(_table(samples))
    if paused := [queue.name for queue in known if queue.is_paused]:
        output.note(f"Paused: {', '.join(paused)}")
    if any(it[name] is None for it in samples for name in ("delayed", "in_flight")):
        output.note(f"{output.UNKNOWN} is what {app.transport.traits.name} cannot tell")
    if any(it["overdue"] for it in samples):
        output.note(f"Overdue means that {OVERDUE_ADVICE}")


@click.command()
@options.url_option
@options.queues_option
@options.dead_letter_queue_option
@click.option(
    "--state",
    "states",
    type=click.Choice(_STATES),
    multiple=True,
    default=["ready"],
    show_default=True,
    help="Repeat to add several up.",
)
@options.json_option
def size(queues: tuple[str, ...], states: tuple[str, ...], as_json: bool, **broker: Any) -> None:
    """Print one number, for scripts and autoscalers.

    \b
    Example:
      babelqueue size --queue orders --state ready --state in-flight
    """
    from babelqueue.admin.stats import total_size

    with connect(**broker) as app:
        total = total_size(app, queues, states)
    output.report(as_json, {"size": total}, str(total))


def _readings(history: "StatsHistory", interval: float) -> Iterator[list[Sample] | TransportError]:
    """Never ends. It yields a broker's errors too, since operators watch during outages."""
    from msgspec.structs import asdict

    while True:
        try:
            readings = {queue: asdict(it) for queue, it in history.read().items()}
        except TransportError as error:
            yield error
        else:
            yield [{"queue": name} | asdict(it.pop("stats")) | it for name, it in readings.items()]
        time.sleep(interval)


def _watch(readings: Iterator[list[Sample] | TransportError], as_json: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    console = output.console()
    if as_json or not console.is_terminal:
        for reading in readings:
            if isinstance(reading, TransportError):
                output.note(one_line(str(reading)))
            elif as_json:
                output.show_json(reading)
            else:
                output.draw(_table(reading))
    with Live(console=console, auto_refresh=False) as live:
        for reading in readings:
            if isinstance(reading, TransportError):
                live.update(Text(one_line(f"{reading} (still trying)"), "red"), refresh=True)
            else:
                live.update(_table(reading), refresh=True)


def _table(samples: Sequence[Sample]) -> "Table":
    headings = ["Queue", "Ready", "Delayed", "In flight", "Dead", "Oldest"]
    rows: list[list[output.Cell]] = [
        [
            (it["queue"], "cyan"),
            *(it[name] for name in ("ready", "delayed", "in_flight", "dead")),
            duration(it["oldest_age"]),
        ]
        for it in samples
    ]
    if any(it["overdue"] for it in samples):
        headings.append("Overdue")
        for row, it in zip(rows, samples, strict=True):
            row.append(it["overdue"])
    if "trend" not in samples[0]:
        return output.table(headings, rows, folding=["Queue"])
    headings += ["Ready/s", "Dead/s"]
    for row, it in zip(rows, samples, strict=True):
        rates = it["ready_per_second"], it["dead_per_second"]
        row += [None if rate is None else f"{rate:+,g}" for rate in rates]
    console = output.console()
    room = console.width - console.measure(output.table(headings, rows)).maximum - 2
    if room >= len("Trend"):
        headings.append("Trend")
        for row, it in zip(rows, samples, strict=True):
            row.append((_trend_line(it["trend"][-room:]), "green"))
    return output.table(headings, rows, folding=["Queue"])


def _trend_line(values: Sequence[int]) -> str:
    low, height = min(values), max(values) - min(values) or 1
    return "".join(_BARS[(value - low) * (len(_BARS) - 1) // height] for value in values)
