"""Each queue's counts, health and workers together, for a screen that shows them all.

Listing queues is quick, while a database counts every message. So the two are separate calls.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from babelqueue.admin.health import Finding, Limits, Workforce, judge, worst_status
from babelqueue.admin.queues import KnownQueue, existing_queues
from babelqueue.admin.stats import stats_of
from babelqueue.app import BabelQueue, Stats
from babelqueue.exceptions import TransportError

_UNKNOWN = Stats(None, None, None, None)
_FAILURES_OF_AN_OUTAGE = 3


class QueueSummary(Struct, frozen=True):
    name: str
    is_paused: bool | None
    stats: Stats = _UNKNOWN
    findings: list[Finding] = []
    workers: int | None = None
    """How many are alive. None if that is not known."""
    dead_letter_queue: str = ""

    @property
    def status(self) -> str:
        return worst_status(self.findings)


class Overview(Struct, frozen=True):
    queues: list[QueueSummary]
    workers: int | None = None

    @classmethod
    def uncounted(cls, queues: Sequence[KnownQueue]) -> Self:
        return cls([QueueSummary(queue.name, queue.is_paused) for queue in queues])

    def total(self, state: str) -> int | None:
        """None unless the broker can count that state on every queue."""
        queues = self.queues
        if state == "dead":  # Queues that share a dead-letter queue each report all of it.
            queues = list({it.dead_letter_queue or it.name: it for it in queues}.values())
        counts = [getattr(queue.stats, state) for queue in queues]
        return None if None in counts else sum(counts)


def read_overview(app: BabelQueue, queues: Sequence[KnownQueue], limits: Limits) -> Overview:
    """A queue that cannot be counted is unhealthy. If the first few cannot, this raises."""
    workforce, failures = Workforce.read(app), 0
    summaries: list[QueueSummary] = []
    for queue in queues:
        try:
            summaries.append(_summary(app, queue, limits, workforce))
        except TransportError as error:
            failures += 1
            if failures == len(summaries) + 1 == min(len(queues), _FAILURES_OF_AN_OUTAGE):
                raise
            findings = [Finding("unhealthy", str(error))]
            summaries.append(QueueSummary(queue.name, queue.is_paused, findings=findings))
    alive = {each.id for queue in queues for each in workforce.of(queue.name) if each.is_alive}
    return Overview(summaries, None if workforce.unknown else len(alive))


def shared_dead_letter_queues(queues: Sequence[KnownQueue]) -> dict[str, str]:
    """By work queue, each dead-letter queue that another of the queues uses too."""
    names = {queue.name: queue.dead_letter_queue for queue in queues}
    users = Counter(names.values())
    return {queue: name for queue, name in names.items() if users[name] > 1}


def dead_letter_owners(queues: Sequence[KnownQueue]) -> list[KnownQueue]:
    """Of queues that share a dead-letter queue, only the first."""
    owners = {queue.dead_letter_queue: queue for queue in reversed(queues)}
    return list(reversed(owners.values()))


def queues_with_dead_letters(app: BabelQueue, named: Sequence[str]) -> dict[str, int | None]:
    """How many each of the `dead_letter_owners` has."""
    owners = dead_letter_owners(existing_queues(app, named))
    return {it.name: size for it in owners if (size := stats_of(app, it).dead) != 0}


def _summary(
    app: BabelQueue, queue: KnownQueue, limits: Limits, workforce: Workforce
) -> QueueSummary:
    stats, alive = stats_of(app, queue), sum(each.is_alive for each in workforce.of(queue.name))
    findings = judge(app, queue, stats, limits, workforce)
    workers = None if workforce.unknown else alive
    return QueueSummary(
        queue.name, queue.is_paused, stats, findings, workers, queue.dead_letter_queue
    )
