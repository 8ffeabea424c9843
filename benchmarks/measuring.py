"""What a row is, and how its sides are measured."""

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
Probe = Callable[..., None]
Figures = dict[str, float]

_queue_numbers = itertools.count(1)


class ProbeError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """One probe on a new queue. Equal runs in an area share one measurement a round."""

    broker: Broker
    probe: Probe
    count: int
    library: Library = OURS
    size: int = 400 - ENVELOPE_OVERHEAD
    """Of the payload. By default the envelope has 400 bytes."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    prepare: Probe | None = None
    """Runs first, in a process of its own."""
    once: bool = False
    """Whether one measurement serves every round."""

    def medians(self, figure: str, rounds: int) -> Figures:
        turns = [self.figures(number) for number in range(rounds)]
        names = {"value": figure, "cpu": f"{figure} cpu"}
        return {
            key: statistics.median(turn[name] for turn in turns)
            for key, name in names.items()
            if key == "value" or name in turns[0]
        }

    def figures(self, round_number: int) -> Figures:
        outcome = _measure(self, 0 if self.once else round_number)
        if isinstance(outcome, ProbeError):
            raise outcome
        return outcome


@dataclass(frozen=True)
class Row:
    name: str
    figure: str
    """Which of its probe's figures it shows."""
    ours: Run
    peer: Run | None = None
    target: float | None = None
    """How many times better than the peer we must be; with no peer, our ceiling in `unit`."""
    unit: str = "/s"
    """Of "/s", more is better. Of anything else, less is better."""
    baseline: str = ""
    """What to call the other side, where that is also us."""
    peer_figure: str = ""
    """The other side's figure, where it has another name."""

    @property
    def against(self) -> str:
        return self.baseline or (self.peer.library.name if self.peer else "")

    @property
    def title(self) -> str:
        return f"{self.name} vs {self.against}" if self.peer else self.name

    def measure(self, rounds: int) -> dict[str, Figures]:
        # The sides take turns, so that a noisy minute hits both.
        for number, run in itertools.product(range(rounds), filter(None, [self.ours, self.peer])):
            run.figures(number)
        result = {"ours": self.ours.medians(self.figure, rounds)}
        if self.peer:
            result["peer"] = self.peer.medians(self.peer_figure or self.figure, rounds)
        return result


def forget_runs() -> None:
    _measure.cache_clear()


@cache
def _measure(run: Run, round_number: int) -> Figures | ProbeError:
    """A failure is returned, so that it is remembered too and its timeout is paid once."""
    queue = f"orders-{next(_queue_numbers):04}"
    with run.broker(queue) as url:
        try:
            if run.prepare:
                _probe(run, run.prepare, url, queue)
            return _probe(run, run.probe, url, queue)
        except ProbeError as error:
            return error


def _probe(run: Run, probe: Probe, url: str, queue: str) -> Figures:
    order = {"probe": _address(probe), "driver": _address(run.library.driver), "url": url}
    order |= {"queue": queue, "count": run.count, "size": run.size, "options": run.options}
    # -E, so that no PYTHONPATH puts our package in the place of the peer of the same name.
    command = [run.library.python(), "-E", "-m", "benchmarks.probes", json.dumps(order)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log, process_group=0
        )
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise ProbeError(f"{run.library.name} took over {TIMEOUT_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):  # it has ended, and left no children
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise ProbeError(f"{run.library.name} exited with {process.returncode}: {last_line}")
    return json.loads(output)


def _address(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"
