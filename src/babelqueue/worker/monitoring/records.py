"""The records that workers write for operators. Times are Unix seconds by the store's clock.

Add new fields at the end, with defaults.
"""

from typing import NamedTuple

from msgspec import Struct

from babelqueue.state.base import Key, StateStore
from babelqueue.state.codec import Codec

BEAT_EVERY = 5.0
STALE_AFTER = 30.0
KEEP_WORKER = 600.0
"""How long after its last heartbeat a dead worker is still listed."""
KEEP_QUEUE = 7 * 24 * 3600.0
OTHER_URNS = ""
"""Stands for bodies without a URN, and for the URNs beyond a record's limit."""

_WORKERS, _QUEUES = ("workers", "all"), ("queues", "all")


class RunningJob(Struct, frozen=True, array_like=True):
    queue: str
    urn: str
    id: str
    started_at: float


class WorkerRecord(Struct, array_like=True):
    host: str
    pid: int
    version: str
    queues: list[str]
    concurrency: int
    memory: int | None
    started_at: float
    seen_at: float
    busy: int
    running: list[RunningJob]
    drained_at: dict[str, float] = {}
    """By queue, when it last left no message ready."""


class QueueRecord(Struct, array_like=True):
    """Outlives the queue's workers, so that a queue is still watched once they have all gone."""

    dead_letter_queue: str
    seen_at: float
    expects_worker: bool
    """False if its last worker was a burst, which is meant to end."""
    drained_at: float = 0.0
    """When that worker last left no message ready; 0 if it never did."""


class Totals(Struct, array_like=True, gc=False):
    handled: int = 0
    """Runs that succeeded."""
    failed: int = 0
    """Runs that failed, whether or not they were retried, and bodies that could not run."""
    run_seconds: float = 0.0
    waits: int = 0
    """How many messages `wait_seconds` is the sum for."""
    wait_seconds: float = 0.0

    @property
    def runs(self) -> int:
        return self.handled + self.failed

    @property
    def mean_run(self) -> float | None:
        return self.run_seconds / self.runs if self.runs else None

    @property
    def mean_wait(self) -> float | None:
        """Seconds until the first attempt started. Of a fast queue's messages, it is a sample."""
        return self.wait_seconds / self.waits if self.waits else None

    def add(self, other: "Totals") -> None:
        self.handled += other.handled
        self.failed += other.failed
        self.run_seconds += other.run_seconds
        self.waits += other.waits
        self.wait_seconds += other.wait_seconds


class CountsRecord(Struct, array_like=True):
    """One period of one queue, or of all. Workers share it, so reads do not grow with them."""

    by_urn: dict[str, Totals] = {}
    writes: list[int] = []
    """The ids of the latest writes, so that one which is sent again is not counted twice."""


class Span(NamedTuple):
    """A stretch of history, as `periods` records of `step` seconds."""

    step: int
    periods: int

    def start_of(self, moment: float) -> int:
        return int(moment // self.step * self.step)

    def key(self, queue: str | None, start: int) -> Key:
        return Key("counts", f"{self.step} {start} {queue or ''}")

    @property
    def keep(self) -> int:
        return self.step * (self.periods + 1)


SPANS = {"hour": Span(60, 60), "day": Span(900, 96)}
WORKERS, QUEUES, COUNTS = Codec(WorkerRecord), Codec(QueueRecord), Codec(CountsRecord)


def worker_key(worker_id: str) -> Key:
    return Key(_WORKERS[0], worker_id, _WORKERS[1])


def queue_key(queue: str) -> Key:
    return Key(_QUEUES[0], queue, _QUEUES[1])


def read_workers(store: StateStore) -> dict[str, WorkerRecord]:
    """By id."""
    return {id: it for id, record in store.scan_all(*_WORKERS) if (it := WORKERS.decode(record))}


def read_queues(store: StateStore) -> dict[str, QueueRecord]:
    return {name: it for name, record in store.scan_all(*_QUEUES) if (it := QUEUES.decode(record))}
