"""The command line: how soon it answers, how it reads a file, and what a second process adds."""

from benchmarks.brokers import memory, redis
from benchmarks.libraries import CELERY
from benchmarks.measuring import Row, Run
from benchmarks.scenarios.cli import compute, help_time, publish_file
from benchmarks.scenarios.common import in_bulk

ROWS = [
    Row(
        "cli --help",
        "time",
        Run(memory, help_time, 1, options={"program": "babelqueue"}),
        Run(memory, help_time, 1, CELERY, options={"program": "celery"}),
        target=2,
        unit=" ms",
    ),
    Row(
        "cli publish --file, to redis",
        "publish",
        Run(redis, publish_file, 100_000),
        Run(redis, in_bulk, 60_000),
        baseline="publish_many",
    ),
    Row(
        "cli worker --processes 2, CPU-bound",
        "consume",
        Run(redis, compute, 120, options={"processes": 2}),
        Run(redis, compute, 60, options={"processes": 1}),
        target=1.7,
        baseline="one process",
    ),
]
