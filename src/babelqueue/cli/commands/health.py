"""`babelqueue health`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from babelqueue.cli import options, output
from babelqueue.cli.commands.stats import OVERDUE_ADVICE, Sample, sample
from babelqueue.cli.connection import (
    chosen_queues,
    connect,
    exists,
    need_queue,
    storage_of,
    warn_of,
)
from babelqueue.cli.errors import FAILURE, one_line
from babelqueue.exceptions import TransportError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.transports.storage import Storage

_EXIT_STATUS = {"healthy": 0, "degraded": 3, "unhealthy": FAILURE}
"""From best to worst."""
_COLOURS = {"healthy": "green", "degraded": "yellow", "unhealthy": "red"}

Finding = tuple[str, str]
"""A status and its reason. A healthy one says what could not be checked."""


class Limits(NamedTuple):
    ready: int
    age: float
    dead: int


@click.command()
@options.url_option
@options.any_queues_option
@options.dead_letter_queue_option
@options.count_option("--max-ready", "ready", least=0, default=10_000)
@options.duration_option("--max-age", "age", default="15m", help="Of the oldest ready message.")
@options.count_option("--max-dead", "dead", least=0, default=0)
@options.json_option
def health(
    url: str, queues: tuple[str, ...], dead_letter_queue: str | None, as_json: bool, **most: Any
) -> None:
    """Say healthy (status 0), degraded (3) or unhealthy (1), and why.

    Degraded is past a limit, with overdue delays, or with a stale worker. Unhealthy is a broker
    that does not answer, a queue that does not exist, or waiting messages whose workers are all
    stale. Broker settings that can lose messages are named, and do not change the status.

    \b
    Example:
      babelqueue health --queue orders --max-ready 500 --max-age 5m --max-dead 10
    """
    limits = Limits(**most)
    risks: list[str] = []
    try:
        with connect(url, dead_letter_queue=dead_letter_queue) as app:
            found = {queue: _examine(app, queue, limits) for queue in chosen_queues(app, queues)}
            # A silent broker would take another timeout to say nothing.
            if any(_worst(findings) != "unhealthy" for findings in found.values()):
                risks = app.transport.admin.risks()
    except TransportError as error:
        found = dict.fromkeys(queues or ["default"], _unreachable(error))
    status = _worst([finding for findings in found.values() for finding in findings])
    if as_json:
        reports = [
            {
                "queue": queue,
                "status": _worst(findings),
                "problems": [why for level, why in findings if level != "healthy"],
                "unchecked": [why for level, why in findings if level == "healthy"],
            }
            for queue, findings in found.items()
        ]
        output.show_json({"status": status, "queues": reports, "risks": risks})
    else:
        rows = [_row(queue, findings) for queue, findings in found.items()]
        output.draw(output.table(["Queue", "Status", "Why"], rows, folding=["Why"]))
        warn_of(risks)
    raise click.exceptions.Exit(_EXIT_STATUS[status])


def _row(queue: str, findings: list[Finding]) -> list[output.Cell]:
    status = _worst(findings)
    return [(queue, "cyan"), (status, _COLOURS[status]), "; ".join(why for _, why in findings)]


def _worst(findings: list[Finding]) -> str:
    return max((level for level, _ in findings), key=list(_EXIT_STATUS).index, default="healthy")


def _unreachable(error: TransportError) -> list[Finding]:
    return [("unhealthy", one_line(str(error)))]


def _examine(app: "BabelQueue", queue: str, limits: Limits) -> list[Finding]:
    try:
        need_queue(app, queue)
        counts = sample(app, queue)
    except TransportError as error:
        return _unreachable(error)
    findings = list(_past_limits(counts, limits))
    broker = app.transport.traits.name
    is_empty = not any(counts[name] for name in ("ready", "delayed", "in_flight", "dead"))
    if storage := storage_of(app):
        findings += _of_workers(storage, queue, counts)
    elif is_empty and exists(app, queue) is None:
        findings.append(("healthy", f"empty, which on {broker} a mistyped name would be too"))
    if counts["ready"] and counts["oldest_age"] is None:
        findings.append(("healthy", f"{broker} cannot tell the age of messages"))
    return findings


def _past_limits(counts: Sample, limits: Limits) -> Iterator[Finding]:
    if (counts["ready"] or 0) > limits.ready:
        yield "degraded", f"{counts['ready']:,} ready (limit {limits.ready:,})"
    if (counts["oldest_age"] or 0) > limits.age:
        waited, limit = output.span(counts["oldest_age"]), output.span(limits.age)
        yield "degraded", f"the oldest has waited {waited} (limit {limit})"
    if counts["overdue"]:
        yield "degraded", f"{output.plural(counts['overdue'], 'overdue message')}: {OVERDUE_ADVICE}"
    if (counts["dead"] or 0) > limits.dead:
        yield "degraded", f"{output.plural(counts['dead'], 'dead letter')} (limit {limits.dead:,})"


def _of_workers(storage: "Storage", queue: str, counts: Sample) -> Iterator[Finding]:
    workers = [worker for worker in storage.workers() if worker.queue == queue]
    if stale := [worker.name for worker in workers if not worker.alive]:
        level = "unhealthy" if counts["ready"] and len(stale) == len(workers) else "degraded"
        count, names = output.plural(len(stale), "stale worker"), ", ".join(stale[:3])
        yield level, f"{count} ({names}), which 'babelqueue maintain' forgets"
    if not (workers or counts["dead"] or queue in storage.queues()):
        yield "degraded", "the file has no message and no worker for this name; is it mistyped?"
