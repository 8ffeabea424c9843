"""Makes `stop()` reach the workers that were started but are not yet running."""

import math
import threading
import time
from weakref import WeakSet

_START_TIME = 5.0
"""How long a thread may take from its start to its call of `run`."""


class PendingStop:
    def __init__(self) -> None:
        self._has_run = self._precedes_first_run = False
        self._starting: WeakSet[threading.Thread] = WeakSet()
        self._have_run: WeakSet[threading.Thread] = WeakSet()
        self._until = -math.inf

    def request(self) -> None:
        self._precedes_first_run = not self._has_run
        starting = WeakSet(each for each in threading.enumerate() if each not in self._have_run)
        starting -= {threading.current_thread(), threading.main_thread()}
        self._starting, self._until = starting, time.monotonic() + _START_TIME

    def applies(self, has_company: bool) -> bool:
        """For a run that begins on this thread. `has_company` says that another is under way."""
        thread = threading.current_thread()
        was_starting = thread in self._starting and thread not in self._have_run
        self._have_run.add(thread)
        self._precedes_first_run &= has_company or not self._has_run
        self._has_run = True
        return self._precedes_first_run or (was_starting and time.monotonic() < self._until)
