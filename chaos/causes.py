"""Which faults can explain a duplicate, and how many each has explained so far."""

import math
from collections import Counter
from typing import NamedTuple

NOTICE_SECONDS = 20
"""How long a client can take to find out that its connection is gone."""
UNSETTLED_SECONDS = 10
"""How long before a fault a handler may have run, with its message still held."""


class Cause(NamedTuple):
    """One fault on one process."""

    fault: int
    """Its position in the history."""
    victim: str
    may_repeat: int


class CauseFinder:
    """Finds the faults that can explain an event. Methods return causes, the likeliest first."""

    def __init__(self, history):
        self._history = sorted(history, key=lambda fault: fault.start)

    def on_any_process(self, start, end):
        return [
            Cause(at, *victim)
            for at, fault in reversed(list(enumerate(self._history)))
            if fault.start <= end and start <= fault.end + NOTICE_SECONDS
            for victim in fault.victims.items()
        ]

    def on_process(self, process, start, end):
        causes = [cause for cause in self.on_any_process(start, end) if cause.victim == process]
        return sorted(causes, key=lambda c: (self._history[c.fault].end < start, c.fault))

    def before_settlement(self, run, before=math.inf):
        """The faults that struck a worker between a run and its settlement."""
        held_until = run.at + UNSETTLED_SECONDS
        for fault in self._history:
            if run.failed and fault.kind == "refuse" and fault.start <= held_until:
                held_until = max(held_until, fault.end + UNSETTLED_SECONDS)
        return self.on_process(run.process, run.at, min(held_until, before))

    def kind_of(self, cause):
        return self._history[cause.fault].kind

    def was_refusing(self, run):
        return any(f.kind == "refuse" and f.start <= run.at <= f.end for f in self._history)

    def active_on_process(self, process, start, end):
        """As `on_process`, without the time that it can take to notice a fault."""
        causes = self.on_process(process, start, end)
        return [cause for cause in causes if start <= self._history[cause.fault].end]


class DuplicateCount:
    """Counts duplicates of one kind against their causes, each up to its `may_repeat`."""

    def __init__(self):
        self.by_cause = Counter()
        self.unexplained = []

    def attribute(self, number, causes):
        for cause in causes:
            if self.by_cause[cause] < cause.may_repeat:
                self.by_cause[cause] += 1
                return
        self.unexplained.append(number)

    def total(self):
        return self.by_cause.total() + len(self.unexplained)
