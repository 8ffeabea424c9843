"""`babelqueue stats` and `size`."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import chosen_queues, connect, need_queue
from babelqueue.cli.errors import one_line
from babelqueue.exceptions import TransportError, UnsupportedError

if TYPE_CHECKING:
    from rich.table import Table

    from babelqueue import BabelQueue

Sample = dict[str, Any]

OVERDUE_ADVICE = "nothing returns delayed messages; start a worker or 'babelqueue reinject'"
_STATES = ("ready", "delayed", "in-flight", "dead")
_BARS = "▁▂▃▄▅▆▇█"
_TREND_SAMPLES = 30


@click.command()
@options.url_option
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
    if not interval:
        raise click.UsageError("--interval must be above 0")
    with connect(**broker) as app:
        names = chosen_queues(app, queues)
        for queue in names:
            need_queue(app, queue)
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(_readings(app, queues, interval), as_json)
            return
        samples = [sample(app, queue) for queue in names]
    if as_json:
        output.show_json(samples)
        return
    output.draw(_table(samples))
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
    total = 0
    with connect(**broker) as app:
        for queue in chosen_queues(app, queues):
            need_queue(app, queue)
            counts = sample(app, queue)
            for state in set(states):
                if (count := counts[state.replace("-", "_")]) is None:
                    name = app.transport.traits.name
                    raise UnsupportedError(f"{name} cannot count {state} messages")
                total += count
    output.report(as_json, {"size": total}, str(total))


def sample(app: "BabelQueue", queue: str) -> Sample:
    from msgspec.structs import asdict

    return {"queue": queue, **asdict(app.stats(queue))}


def _readings(
    app: "BabelQueue", queues: Sequence[str], interval: float
) -> Iterator[list[Sample] | TransportError]:
    """For ever, since an outage is just when an operator is watching."""
    histories: dict[str, deque[tuple[float, Sample]]] = {}
    while True:
        try:
            # A queue that drains is no longer listed, but stays on the screen.
            names = dict.fromkeys([*histories, *chosen_queues(app, queues)])
            samples = [sample(app, queue) for queue in names]
        except TransportError as error:
            yield error
        else:
            now = time.monotonic()
            for it in samples:
                history = histories.setdefault(it["queue"], deque(maxlen=_TREND_SAMPLES))
                history.append((now, it))
                then, before = history[max(len(history) - 2, 0)]
                for name in ("ready", "dead"):
                    is_known = now > then and it[name] is not None
                    rate = round((it[name] - before[name]) / (now - then), 1) if is_known else None
                    it[f"{name}_per_second"] = rate
                it["trend"] = [past["ready"] or 0 for _, past in history]
            yield samples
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
            output.span(it["oldest_age"]),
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
