"""Each queue's counts, health and workers together, for a screen that shows them all."""

from collections.abc import Sequence

from msgspec import Struct

from babelqueue.admin.health import Finding, Limits, Workforce, judge, worst_status
from babelqueue.admin.queues import KnownQueue, existing_queues, known_queues
from babelqueue.admin.stats import stats_of
from babelqueue.app import BabelQueue, Stats
from babelqueue.exceptions import TransportError

MAX_QUEUES = 100


class QueueSummary(Struct, frozen=True):
    name: str
    dead_letter_queue: str
    is_paused: bool | None
    stats: Stats
    findings: list[Finding]
    workers: int | None
    """How many are alive. None if that is not known."""

    @property
    def status(self) -> str:
        return worst_status(self.findings)

    def seen_by(self, app: BabelQueue) -> BabelQueue:
        """`app`, but looking for dead letters where this queue's workers put them."""
        return app.with_dead_letter_queue(self.dead_letter_queue)


class Overview(Struct, frozen=True):
    queues: list[QueueSummary]
    """The first `MAX_QUEUES`, by name."""
    left_out: int
    workers: int | None

    def total(self, state: str) -> int | None:
        """None unless the broker can count that state on every queue."""
        counts = [getattr(queue.stats, state) for queue in self.queues]
        return None if None in counts else sum(counts)


def read_overview(
    app: BabelQueue, named: Sequence[str], limits: Limits, name_contains: str = ""
) -> Overview:
    """Of the queues named, or else all that are known. Raises if none of them can be counted."""
    known = [it for it in existing_queues(app, named) if name_contains.lower() in it.name.lower()]
    workforce, summaries, errors = Workforce.read(app), [], []
    for queue in known[:MAX_QUEUES]:
        try:
            summaries.append(_summary(app, queue, limits, workforce))
        except TransportError as error:
            errors.append(error)
            if len(errors) == len(known) or len(errors) == len(summaries) + 1 == 3:
                raise
            unknown, findings = Stats(None, None, None, None), [Finding("unhealthy", str(error))]
            names = queue.name, queue.dead_letter_queue
            summaries.append(QueueSummary(*names, queue.is_paused, unknown, findings, None))
    alive = {each.id for queue in known for each in workforce.of(queue.name) if each.is_alive}
    return Overview(
        summaries, len(known) - len(summaries), None if workforce.unknown else len(alive)
    )


def summarize_queue(app: BabelQueue, queue: str, limits: Limits) -> QueueSummary:
    return _summary(app, known_queues(app, [queue])[0], limits, Workforce.read(app))


def app_for(app: BabelQueue, queue: str) -> BabelQueue:
    """As `QueueSummary.seen_by`, for a caller that has only the queue's name."""
    return app.with_dead_letter_queue(known_queues(app, [queue])[0].dead_letter_queue)


def queues_with_dead_letters(app: BabelQueue, named: Sequence[str]) -> dict[str, int | None]:
    """How many each has. Of queues that share a dead-letter queue, only the first is given."""
    owners = {it.dead_letter_queue: it for it in reversed(existing_queues(app, named))}
    sizes = {it.name: stats_of(app, it).dead for it in reversed(owners.values())}
    return {name: size for name, size in sizes.items() if size != 0}


def _summary(
    app: BabelQueue, queue: KnownQueue, limits: Limits, workforce: Workforce
) -> QueueSummary:
    stats, alive = stats_of(app, queue), sum(each.is_alive for each in workforce.of(queue.name))
    return QueueSummary(
        queue.name,
        queue.dead_letter_queue,
        queue.is_paused,
        stats,
        judge(app, queue, stats, limits, workforce),
        None if workforce.unknown else alive,
    )
