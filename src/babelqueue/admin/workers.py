"""Lists the workers: who is alive, and what each is running."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from babelqueue.app import BabelQueue
from babelqueue.transports.storage import WorkerInfo
from babelqueue.worker.monitoring.records import (
    KEEP_WORKER,
    STALE_AFTER,
    RunningJob,
    WorkerRecord,
    read_workers,
)

__all__ = ["RunningJob", "Worker", "list_workers"]


class Worker(Struct, frozen=True, kw_only=True):
    """Times are Unix seconds by the store's clock.

    A consumer that only a SQL queue knows, such as a loop around `app.receive`, sends no heartbeat.
    What it does not tell is None.
    """

    id: str
    host: str
    pid: int
    queues: list[str]
    started_at: float
    seen_at: float
    is_alive: bool
    """False once it has been silent for too long. It is listed for ten minutes from `seen_at`."""
    version: str | None = None
    concurrency: int | None = None
    memory: int | None = None
    """The most bytes that its process has held."""
    busy: int | None = None
    """How many handlers were running at `seen_at`."""
    running: list[RunningJob] = []
    """The twenty of those that had run longest, the longest first."""

    @property
    def name(self) -> str:
        return f"{self.host}:{self.pid}"


def list_workers(app: BabelQueue, queue: str | None = None) -> list[Worker]:
    """By host and age. Raises `ConfigurationError` if the app has no state store."""
    store = app.features.state("listing workers")
    records, now = read_workers(store), store.now()
    workers = [
        Worker(id=id, is_alive=now - record.seen_at < STALE_AFTER, **_shown(record))
        for id, record in records.items()
    ]
    workers += list(_other_consumers(app, {worker.name for worker in workers}, now))
    chosen = [worker for worker in workers if queue is None or queue in worker.queues]
    return sorted(chosen, key=lambda worker: (worker.host, worker.started_at))


def _shown(record: WorkerRecord) -> dict[str, Any]:
    return {name: value for name, value in asdict(record).items() if name != "drained_at"}


def _other_consumers(app: BabelQueue, listed: set[str], now: float) -> Iterator[Worker]:
    by_process: dict[tuple[str, bool], list[WorkerInfo]] = {}
    for row in app.transport.storage.workers() if app.transport.storage else ():
        if row.name not in listed and (row.alive or now - row.seen_at < KEEP_WORKER):
            by_process.setdefault((row.name, row.alive), []).append(row)
    for (name, is_alive), rows in by_process.items():
        host, _, pid = name.rpartition(":")
        yield Worker(
            id=name if is_alive else f"{name} stale",
            host=host,
            pid=int(pid),
            queues=sorted({row.queue for row in rows}),
            started_at=min(row.started_at for row in rows),
            seen_at=max(row.seen_at for row in rows),
            is_alive=is_alive,
        )
