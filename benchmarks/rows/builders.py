"""Functions that build the rows that several areas have."""

from dataclasses import replace
from typing import Any

from benchmarks.drivers.bare_clients import BareClient
from benchmarks.libraries import SDK, Library
from benchmarks.measuring import Broker, Row, Run
from benchmarks.scenarios.common import fill, peak_memory, single_publishes, steady
from benchmarks.scenarios.databases import BACKLOG, behind_backlog
from benchmarks.scenarios.special_cases import failing, poison, redriving

DEFAULT_TARGET = 2
"""How many times better than a peer we must be, unless the disk or the handler is the limit."""
WORKER_MEGABYTES = 60
BARE_CLIENT_TARGET = 0.85
"""A single publish is bound by its round trip, so it need only be within 15% of a bare client."""


def with_peer(ours: Run, peer_count: int, peer: Library = SDK) -> tuple[Run, Run]:
    """The same run for a peer, with a count that keeps it busy for about as long."""
    return ours, replace(ours, library=peer, count=peer_count)


def row(what: str, figure: str, ours: Run, *rest: Any, **details: Any) -> Row:
    """A row whose name starts with its broker's."""
    broker = ours.broker.__name__.replace("_", " ")
    return Row(f"{broker} {what}", figure, ours, *rest, **details)


def bare_client_row(broker: Broker, client: type[BareClient], count: int) -> Row:
    runs = with_peer(Run(broker, single_publishes, count), count, Library("a bare client", client))
    return row("publish", "publish", *runs, BARE_CLIENT_TARGET, baseline="a bare client")


def special_case_rows(broker: Broker, count: int) -> list[Row]:
    """Large records, failures, poison and redrive, with no peer. `count` is for small messages."""
    records = {"records": True}
    runs = {
        "10 KB of records": Run(broker, steady, count // 5, size=10_000, options=records),
        "1 MB of records": Run(broker, steady, 30, size=990_000, options=records),
    }
    return [
        *(row(f"consume, {label}", "consume", run) for label, run in runs.items()),
        *(row(f"publish_many, {label}", "publish", run) for label, run in runs.items()),
        row("every message failing 3 times", "consume", Run(broker, failing, count // 10)),
        row("all poison", "consume", Run(broker, poison, count // 2)),
        row("redrive", "redrive", Run(broker, redriving, count // 2)),
    ]


def backlog_row(broker: Broker, kind: str, **options: Any) -> Row:
    run = Run(broker, behind_backlog, 20_000, options=options, once=True)
    what = f"consume behind {BACKLOG:,} {kind}"
    return row(what, "behind", run, run, 1 / 1.3, baseline="no backlog", peer_figure="empty")


def memory_row(broker: Broker, count: int, size: int = Run.size) -> Row:
    run = Run(broker, peak_memory, count, size=size, prepare=fill, once=True)
    what = f"worker's memory, backlog of {count:,}" + (" at 1 MB" if size > Run.size else "")
    return row(what, "memory", run, target=WORKER_MEGABYTES, unit=" MB")
