"""The app's state store, with what all the job features need around it."""

from typing import Any

from babelqueue.backends.clock import ServerClock
from babelqueue.state.base import StateStore

_CLOCK_TRUSTED_FOR = 10.0


class JobStore:
    def __init__(self, state: StateStore, keep: float, cipher: Any) -> None:
        self.state = state
        self.read = state.read
        self.update = state.update_all
        self.keep = keep
        """Seconds for which the record of something that has ended stays."""
        self.cipher = cipher
        """Set in an app that encrypts fields."""
        self._clock = ServerClock(_CLOCK_TRUSTED_FOR, first_asks=3)

    def now(self) -> float:
        """The store's time, which needs a round trip only every few seconds."""
        return self._clock.now(self.state.now)
