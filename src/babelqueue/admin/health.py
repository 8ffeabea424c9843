"""Decides whether queues are healthy, degraded or unhealthy, and says why."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import Struct

from babelqueue.admin.queues import can_browse, exists, queue_names, require_queue
from babelqueue.admin.stats import OVERDUE_ADVICE
from babelqueue.admin.text import duration, plural
from babelqueue.app import BabelQueue, Stats
from babelqueue.exceptions import TransportError

STATUSES = ("healthy", "degraded", "unhealthy")
"""From best to worst."""


class Limits(NamedTuple):
    """A queue that passes any of these is degraded. `age` is in seconds."""

    ready: int
    age: float
    dead: int


class Finding(NamedTuple):
    """A finding whose status is "healthy" names something that could not be checked."""

    status: str
    reason: str


class HealthReport(Struct):
    findings: dict[str, list[Finding]]
    """By queue."""
    risks: list[str]
    """Broker settings that can lose messages. They do not change the status."""

    @classmethod
    def unreachable(cls, queues: Sequence[str], error: TransportError) -> Self:
        return cls({queue: [Finding("unhealthy", str(error))] for queue in queues}, [])

    @property
    def status(self) -> str:
        return worst_status(each for findings in self.findings.values() for each in findings)


def worst_status(findings: Iterable[Finding]) -> str:
    return max((finding.status for finding in findings), key=STATUSES.index, default="healthy")


def check_health(app: BabelQueue, queues: Sequence[str], limits: Limits) -> HealthReport:
    """With no `queues`, checks all that the broker can list. An outage is reported, not raised."""
    try:
        found = {queue: _check_queue(app, queue, limits) for queue in queue_names(app, queues)}
        # If the broker is not answering, asking for its risks would cost another timeout.
        is_up = any(worst_status(findings) != "unhealthy" for findings in found.values())
        return HealthReport(found, app.transport.admin.risks() if is_up else [])
    except TransportError as error:
        return HealthReport.unreachable(queues or [app.queue], error)


def _check_queue(app: BabelQueue, queue: str, limits: Limits) -> list[Finding]:
    try:
        require_queue(app, queue)
        stats = app.stats(queue)
    except TransportError as error:
        return [Finding("unhealthy", str(error))]
    findings = [Finding("degraded", reason) for reason in _exceeded_limits(stats, limits)]
    broker = app.transport.traits.name
    is_empty = not (stats.ready or stats.delayed or stats.in_flight or stats.dead)
    if can_browse(app):
        findings += _check_workers(app, queue, stats)
    elif is_empty and exists(app, queue) is None:
        reason = f"empty, which on {broker} a mistyped name would be too"
        findings.append(Finding("healthy", reason))
    if stats.ready and stats.oldest_age is None:
        findings.append(Finding("healthy", f"{broker} cannot tell the age of messages"))
    return findings


def _exceeded_limits(stats: Stats, limits: Limits) -> Iterator[str]:
    if (stats.ready or 0) > limits.ready:
        yield f"{stats.ready:,} ready (limit {limits.ready:,})"
    if (stats.oldest_age or 0) > limits.age:
        yield f"the oldest has waited {duration(stats.oldest_age)} (limit {duration(limits.age)})"
    if stats.overdue:
        yield f"{plural(stats.overdue, 'overdue message')}: {OVERDUE_ADVICE}"
    if (dead := stats.dead or 0) > limits.dead:
        yield f"{plural(dead, 'dead letter')} (limit {limits.dead:,})"


def _check_workers(app: BabelQueue, queue: str, stats: Stats) -> Iterator[Finding]:
    workers = [worker for worker in app.storage.workers() if worker.queue == queue]
    if stale := [worker.name for worker in workers if not worker.alive]:
        status = "unhealthy" if stats.ready and len(stale) == len(workers) else "degraded"
        count, names = plural(len(stale), "stale worker"), ", ".join(stale[:3])
        yield Finding(status, f"{count} ({names}), which 'babelqueue maintain' forgets")
    if not (workers or stats.dead or queue in app.storage.queues()):
        reason = "there is no message and no worker for this name; is it mistyped?"
        yield Finding("degraded", reason)
