"""How soon each page of the dashboard answers."""

from benchmarks.brokers import postgres, redis, sqlite
from benchmarks.measuring import Row, Run
from benchmarks.scenarios.dashboard import COUNTED, FIGURES, open_pages

ROWS = [
    Row(f"dashboard on {broker.__name__}: {figure}", figure, run, target=target, unit=" ms")
    for broker in (sqlite, postgres, redis)
    for run in [Run(broker, open_pages, 1_000_000, once=True)]
    for figure, target in [*((page, 300) for page in FIGURES), (COUNTED, None)]
]
