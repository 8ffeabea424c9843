"""The outbox's relay, and the cost of a write."""

import sqlite3
import sys
from collections import deque
from itertools import islice
from typing import Any

from babelqueue import EnvelopeCodec, outbox
from benchmarks.drivers.base import URN
from benchmarks.scenarios.workload import Workload


class Backlog:
    """One store for both libraries, so cheap that only the relays are compared."""

    def __init__(self) -> None:
        self.rows: deque[Any] = deque()

    def save(self, encoded: str, queue: str) -> str:
        self.rows.append(outbox.OutboxRecord(str(len(self.rows)), encoded, queue))
        return self.rows[-1].id

    def fetch_unpublished(self, limit: int) -> list[Any]:
        return list(islice(self.rows, limit))

    def mark_published(self, ids: list[str]) -> None:
        for _ in ids:
            self.rows.popleft()

    def mark_failed(self, id: str, error: str) -> None:
        sys.exit(f"row {id} failed: {error}")


def relay(work: Workload) -> None:
    store = Backlog()
    _write(work, store)
    relay = outbox.OutboxRelay(work.driver.app.transport, store)
    with work.timed("relay"):
        relay.drain()
    work.drain()


def write(work: Workload) -> None:
    """Microseconds that one message adds to a transaction, without the commit."""
    shop = work.driver.url.removeprefix("sqlite:///") + "-shop"
    store = outbox.SqliteOutboxStore(sqlite3.connect(shop))
    store.create_table()
    with work.timed("write"):
        _write(work, store)
    work.figures["cost"] = work.microseconds("write")


def _write(work: Workload, store: Any) -> None:
    writer = outbox.Outbox(store)
    for data in work.payloads():
        writer.write(EnvelopeCodec.make(URN, data, queue=work.driver.queue))
