"""Decides whether queues are healthy, degraded or unhealthy, and says why."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, Self

from msgspec import Struct

from babelqueue.admin.queues import (
    KnownQueue,
    existing_queues,
    exists,
    may_be_others,
    require_queue,
)
from babelqueue.admin.schedules import ScheduleInfo, list_schedules
from babelqueue.admin.stats import OVERDUE_ADVICE, stats_of
from babelqueue.admin.text import duration, plural
from babelqueue.admin.workers import Worker, list_workers
from babelqueue.app import BabelQueue, Stats
from babelqueue.exceptions import TransportError
from babelqueue.state.base import StoreRefusedError

STATUSES = ("healthy", "degraded", "unhealthy")
"""From best to worst."""
DEFAULT_READY, DEFAULT_AGE, DEFAULT_DEAD = 10_000, 900.0, 0
WORKER_GRACE = 60.0
"""For how many seconds work may wait with no worker, as it does during a restart."""
SCHEDULE_GRACE = 60.0
"""How many seconds late a schedule's message may be."""


class Limits(NamedTuple):
    """A queue that passes any of these is degraded. `age` is in seconds.

    So is a queue on which a limit that was given cannot be checked. None takes the default.
    """

    ready: int | None = None
    age: float | None = None
    dead: int | None = None


class Finding(NamedTuple):
    """A finding whose status is "healthy" is a note, such as of a default that was not checked."""

    status: str
    reason: str


PAUSED = Finding("healthy", "it is paused")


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


class Workforce(Struct, frozen=True):
    """All the workers and their schedules, read once for all the queues."""

    workers: list[Worker] = []
    now: float = 0.0
    """By the store's clock."""
    unknown: Finding | None = None
    """Why the workers cannot be listed, if they cannot."""
    schedules: list[ScheduleInfo] = []

    @classmethod
    def read(cls, app: BabelQueue) -> Self:
        if not (store := app.features.optional_state()):
            return cls(unknown=Finding("healthy", "without a state store, workers are not known"))
        try:
            return cls(list_workers(app), store.now(), schedules=list_schedules(app))
        except StoreRefusedError:
            why = "this user may not read the state store, so workers are not known"
            return cls(unknown=Finding("healthy", why))
        except TransportError as error:
            return cls(unknown=Finding("degraded", f"workers are not known: {error}"))

    def of(self, queue: str) -> list[Worker]:
        return [worker for worker in self.workers if queue in worker.queues]


def check_health(app: BabelQueue, queues: Sequence[str], limits: Limits) -> HealthReport:
    """With no `queues`, checks all that are known. An outage is reported, not raised."""
    try:
        known, workforce = existing_queues(app, queues), cache(partial(Workforce.read, app))
        may_be_mistyped = bool(queues) or len(known) == 1
        found = {it.name: _check_queue(app, it, limits, workforce, may_be_mistyped) for it in known}
        if not queues and may_be_others(app, known):
            reason = f"{app.transport.traits.name} cannot list its queues, so there may be others"
            found[known[0].name].append(Finding("healthy", reason))
        # If the broker is not answering, asking for its risks would cost another timeout.
        is_up = any(worst_status(findings) != "unhealthy" for findings in found.values())
        if is_up and not queues:
            # A queue that its schedule has never reached is known by nothing else.
            for name in {it.queue for it in workforce().schedules}.difference(found):
                if late := list(_check_schedules(KnownQueue(name, "", None), workforce())):
                    found[name] = late
        return HealthReport(found, app.transport.admin.risks() if is_up else [])
    except TransportError as error:
        return HealthReport.unreachable(queues or [app.queue], error)


def judge(
    app: BabelQueue, queue: KnownQueue, stats: Stats, limits: Limits, workforce: Workforce
) -> list[Finding]:
    """For a caller that has read the numbers already. It asks nothing of the broker."""
    findings = [
        *_exceeded_limits(stats, limits),
        *_check_delays(queue, stats),
        *_unchecked_limits(stats, limits, app.transport.traits.name),
        *_check_workers(queue, stats, workforce),
        *_check_schedules(queue, workforce),
    ]
    if queue.is_paused:
        findings.append(PAUSED)
    return findings


def _check_queue(
    app: BabelQueue,
    queue: KnownQueue,
    limits: Limits,
    workforce: Callable[[], Workforce],
    may_be_mistyped: bool,
) -> list[Finding]:
    try:
        require_queue(app, queue.name)
        stats = stats_of(app, queue)
    except TransportError as error:
        return [Finding("unhealthy", str(error))]
    has_messages = stats.ready or stats.delayed or stats.in_flight or stats.dead
    is_used = has_messages or queue.report or queue.is_paused or workforce().of(queue.name)
    findings = list(_check_name(app, queue.name)) if may_be_mistyped and not is_used else []
    return findings + judge(app, queue, stats, limits, workforce())


def _check_name(app: BabelQueue, queue: str) -> Iterator[Finding]:
    """For a queue that shows no sign of use."""
    if app.transport.storage:
        if queue not in app.storage.queues():
            reason = "there is no message and no worker for this name; is it mistyped?"
            yield Finding("degraded", reason)
    elif exists(app, queue) is None:
        broker = app.transport.traits.name
        yield Finding("healthy", f"empty, which on {broker} a mistyped name would be too")


def _exceeded_limits(stats: Stats, limits: Limits) -> Iterator[Finding]:
    ready = DEFAULT_READY if limits.ready is None else limits.ready
    age = DEFAULT_AGE if limits.age is None else limits.age
    dead = DEFAULT_DEAD if limits.dead is None else limits.dead
    if (stats.ready or 0) > ready:
        yield Finding("degraded", f"{stats.ready:,} ready (limit {ready:,})")
    if (stats.oldest_age or 0) > age:
        waited = duration(stats.oldest_age)
        yield Finding("degraded", f"the oldest has waited {waited} (limit {duration(age)})")
    if stats.dead and stats.dead > dead:
        yield Finding("degraded", f"{plural(stats.dead, 'dead letter')} (limit {dead:,})")


def _check_delays(queue: KnownQueue, stats: Stats) -> Iterator[Finding]:
    """Delays go unattended in a pause and between bursts. The limit on age then covers them."""
    is_resting = queue.is_paused or (queue.report and not queue.report.expects_worker)
    if stats.overdue and not (is_resting and stats.oldest_age is not None):
        yield Finding("degraded", f"{plural(stats.overdue, 'overdue message')}: {OVERDUE_ADVICE}")


def _unchecked_limits(stats: Stats, limits: Limits, broker: str) -> Iterator[Finding]:
    for is_unknown, limit, what in (
        (stats.ready is None, limits.ready, "count ready messages"),
        (stats.ready != 0 and stats.oldest_age is None, limits.age, "tell the age of messages"),
        (stats.dead is None, limits.dead, "count this queue's dead letters"),
    ):
        if is_unknown and limit is None:
            yield Finding("healthy", f"{broker} cannot {what}")
        elif is_unknown:
            yield Finding("degraded", f"{broker} cannot {what}, so that limit cannot be checked")


def _check_workers(queue: KnownQueue, stats: Stats, workforce: Workforce) -> Iterator[Finding]:
    is_waiting = bool(stats.ready) and not queue.is_paused
    if workforce.unknown:
        if is_waiting or workforce.unknown.status != "healthy":
            yield workforce.unknown
        return
    workers = workforce.of(queue.name)
    if stale := [worker.name for worker in workers if not worker.is_alive]:
        status = "unhealthy" if is_waiting and len(stale) == len(workers) else "degraded"
        yield Finding(status, f"{plural(len(stale), 'stale worker')} ({', '.join(stale[:3])})")
    elif is_waiting and not workers:
        yield _without_a_worker(queue, stats, workforce.now)
    elif stats.in_flight and not workers and queue.report and queue.report.expects_worker:
        # What a killed worker held stays in flight until another worker recovers it.
        yield Finding("degraded", f"{stats.in_flight:,} in flight and no worker")


def _check_schedules(queue: KnownQueue, workforce: Workforce) -> Iterator[Finding]:
    for schedule in workforce.schedules:
        late_by = workforce.now - schedule.next_at / 1000 if schedule.next_at else 0
        if schedule.queue != queue.name or late_by <= SCHEDULE_GRACE:
            continue
        reason = f"schedule {schedule.name!r} is {duration(late_by)} late"
        if schedule.is_active:
            yield Finding("degraded", f"{reason}: its workers cannot publish it; see their log")
            continue
        # Workers that run without it may have had it removed from their code.
        has_worker = any(worker.is_alive for worker in workforce.of(queue.name))
        is_abandoned = queue.report and queue.report.expects_worker and not has_worker
        yield Finding("degraded" if is_abandoned else "healthy", f"{reason}: no worker has it")


def _without_a_worker(queue: KnownQueue, stats: Stats, now: float) -> Finding:
    """Other SDKs send no heartbeat, and a burst is meant to end, so silence alone is no fault."""
    waiting = f"{stats.ready:,} ready and no worker"
    if queue.report:
        gone_for = now - queue.report.seen_at
        reason = f"{waiting}; the last was seen {duration(gone_for)} ago"
        if not queue.report.expects_worker:
            return Finding("healthy", f"{reason}, and was a burst")
        is_abandoned = gone_for > WORKER_GRACE and not stats.in_flight
        return Finding("unhealthy" if is_abandoned else "degraded", reason)
    if (stats.oldest_age or 0) > WORKER_GRACE and stats.in_flight == 0:
        return Finding("degraded", f"{waiting}; the oldest has waited {duration(stats.oldest_age)}")
    return Finding("healthy", "no worker has reported on it; other SDKs' workers never do")
