"""When jobs under a rate limit started."""

import math
import time

from babelqueue import current_job
from babelqueue.jobs.limits.limiter import Limiter


class Starts(list):
    """A thread can stall between a job's admission and its handler's first line.

    So a start counts at the latest from the deadline by which the job was admitted.
    """

    def __init__(self, monkeypatch):
        self._deadlines, take = {}, Limiter.take

        def take_and_note(limiter, run, has_just_asked):
            self._deadlines[run.id] = taken = take(limiter, run, has_just_asked)
            return taken

        monkeypatch.setattr(Limiter, "take", take_and_note)

    def note(self):
        self.append(min(time.monotonic(), self._deadlines.get(current_job().id, math.inf)))

    def shortest_span(self, count):
        """Of any `count` starts in a row."""
        times = sorted(self)
        return min(last - first for first, last in zip(times, times[count - 1 :], strict=False))
