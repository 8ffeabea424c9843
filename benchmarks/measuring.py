"""A row of the results compares two runs. This module defines both, and measures them."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from benchmarks.drivers.base import ENVELOPE_OVERHEAD
from benchmarks.libraries import OURS, Library
from benchmarks.peers import ROOT

TIMEOUT_SECONDS = 180

Broker = Callable[[str], AbstractContextManager[str]]
Scenario = Callable[..., None]
Figures = dict[str, float]

_queue_numbers = itertools.count(1)


class ScenarioError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """One scenario on a new queue. Rows with an equal run share its measurement in each round."""

    broker: Broker
    scenario: Scenario
    count: int
    library: Library = OURS
    size: int = 400 - ENVELOPE_OVERHEAD
    """Of the payload. By default the envelope has 400 bytes."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    prepare: Scenario | None = None
    """Runs first, in a process of its own."""
    once: bool = False
    """Whether one measurement serves every round."""

    def medians(self, figure: str, rounds: int) -> Figures:
        results = [self.figures(number) for number in range(rounds)]
        names = {"value": figure, "cpu": f"{figure} cpu"}
        return {
            key: statistics.median(result[name] for result in results)
            for key, name in names.items()
            if key == "value" or name in results[0]
        }

    def figures(self, round_number: int) -> Figures:
        outcome = _measure(self, 0 if self.once else round_number)
        if isinstance(outcome, ScenarioError):
            raise outcome
        return outcome


@dataclass(frozen=True)
class Row:
    name: str
    figure: str
    """Which of its scenario's figures it shows."""
    ours: Run
    peer: Run | None = None
    target: float | None = None
    """How many times better than the peer we must be; with no peer, our ceiling in `unit`."""
    unit: str = "/s"
    """Of "/s", more is better. Of anything else, less is better."""
    baseline: str = ""
    """The name of the other run, when we are compared with ourselves."""
    peer_figure: str = ""
    """The name of the other run's figure, if it differs from `figure`."""

    @property
    def against(self) -> str:
        return self.baseline or (self.peer.library.name if self.peer else "")

    @property
    def title(self) -> str:
        return f"{self.name} vs {self.against}" if self.peer else self.name

    def measure(self, rounds: int) -> dict[str, Figures]:
        # Our run and the peer's alternate, so that noise on the machine affects both.
        for number, run in itertools.product(range(rounds), filter(None, [self.ours, self.peer])):
            run.figures(number)
        result = {"ours": self.ours.medians(self.figure, rounds)}
        if self.peer:
            result["peer"] = self.peer.medians(self.peer_figure or self.figure, rounds)
        return result


def forget_runs() -> None:
    _measure.cache_clear()


@cache
def _measure(run: Run, round_number: int) -> Figures | ScenarioError:
    """Returns a failure instead of raising it, so that it is cached and not run again."""
    queue = f"orders-{next(_queue_numbers):04}"
    with run.broker(queue) as url:
        try:
            if run.prepare:
                _run_scenario(run, run.prepare, url, queue)
            return _run_scenario(run, run.scenario, url, queue)
        except ScenarioError as error:
            return error


def _run_scenario(run: Run, scenario: Scenario, url: str, queue: str) -> Figures:
    spec = {
        "scenario": _import_path(scenario),
        "driver": _import_path(run.library.driver),
        "url": url,
    }
    spec |= {"queue": queue, "count": run.count, "size": run.size, "options": run.options}
    # -E, so that no PYTHONPATH puts our package in the place of the peer of the same name.
    command = [run.library.python(), "-E", "-m", "benchmarks.scenarios", json.dumps(spec)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as state,
    ):
        environment = os.environ | {"XDG_STATE_HOME": state}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log, process_group=0
        )
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise ScenarioError(f"{run.library.name} took over {TIMEOUT_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):  # it has ended, and left no children
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise ScenarioError(f"{run.library.name} exited with {process.returncode}: {last_line}")
    return json.loads(output)


def _import_path(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"
