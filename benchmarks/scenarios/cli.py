"""Runs the installed commands, as an operator would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.drivers.base import URN
from benchmarks.scenarios.workload import Workload

BUSY_APP = f"""
import time
from babelqueue import BabelQueue

app = BabelQueue()


@app.handler({URN!r})
def compute(data):
    started = time.time()
    sum(n * n for n in range(500_000))
    print(f"{{started}} {{time.time()}}\\n", end="", flush=True)
"""


def help_time(work: Workload, program: str) -> None:
    started = time.perf_counter()
    _run(program, "--help")
    work.figures["time"] = (time.perf_counter() - started) * 1000


def publish_file(work: Workload) -> None:
    """Start-up and the check of the whole file are included."""
    with TemporaryDirectory() as folder:
        lines = (f"{json.dumps(order)}\n" for order in work.payloads())
        Path(folder, "orders.jsonl").write_text("".join(lines))
        started = time.perf_counter()
        _babelqueue(work, folder, "publish", URN, "--file", "orders.jsonl")
        work.figures["publish"] = work.count / (time.perf_counter() - started)
    work.drain()


def compute(work: Workload, processes: int) -> None:
    """From the first handler's start to the last one's end."""
    work.fill()
    with TemporaryDirectory() as folder:
        Path(folder, "busy.py").write_text(BUSY_APP)
        worker = "worker", "busy:app", "--burst", f"--processes={processes}"
        times = list(map(float, _babelqueue(work, folder, *worker).split()))
    work.expect_all(len(times) // 2, "were handled")
    work.figures["consume"] = work.count / (max(times) - min(times))


def _babelqueue(work: Workload, folder: str, *arguments: str) -> str:
    settings = os.environ | {"BABELQUEUE_URL": work.driver.url, "BABELQUEUE_CONFIG": os.devnull}
    return _run("babelqueue", *arguments, "--queue", work.driver.queue, cwd=folder, env=settings)


def _run(program: str, *arguments: str, **where: object) -> str:
    command = [sys.executable, "-E", "-m", program, *arguments]
    return subprocess.check_output(command, text=True, **where)
