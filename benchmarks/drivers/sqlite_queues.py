"""Other queues on SQLite, each syncing every commit as our default does."""

import json
from collections.abc import Iterable

from benchmarks.drivers.base import ENVELOPE_OVERHEAD, Data, Driver, Handler


class LocalQueue(Driver):
    padding = ENVELOPE_OVERHEAD

    def connect(self) -> None:
        from localqueue import DurabilityMode, SimpleQueue

        folder = self.url.removeprefix("sqlite:///")
        self.store = SimpleQueue(folder, self.queue, durability=DurabilityMode.DURABLE)

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.store.put(data)

    def publish_many(self, payloads: Iterable[Data]) -> None:
        self.store.put_many(list(payloads))

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        for _ in range(count):
            job = self.store.get(timeout=30)
            handler(job.data, None)
            self.store.ack(job)


class Huey(Driver):
    """Its storage alone, which has no leases: a take is also the ack."""

    padding = ENVELOPE_OVERHEAD

    def connect(self) -> None:
        from huey.storage import SqliteStorage

        self.store = SqliteStorage(self.queue, self.url.removeprefix("sqlite:///"), fsync=True)

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.store.enqueue(json.dumps(data, separators=(",", ":")).encode())

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        for _ in range(count):
            handler(json.loads(self.store.dequeue()), None)
