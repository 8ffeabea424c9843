"""Picks out the messages that may be killing their workers.

SQS counts deaths, retries and releases as one, but each death takes a whole lease. That gives
only a suspicion, which `trials` puts to the test.
"""

import math
import threading
import time
from collections import OrderedDict

from babelqueue.transports.sqs.projection import Message, earlier_receives, first_received_at

PRESUMED_DEATHS = 3
"""With the default `max_attempts`, retries alone never make this many receives."""
MOST_AT_ONCE = 250
SECONDS_FOR_ONE_MORE = 60
"""Slow retries look like deaths. A flood of them must not all run alone, and all write tags."""
_REMEMBERED = 10_000


class Suspects:
    """Those of one consumer. Thread-safe."""

    def __init__(self, lease: int) -> None:
        # One lease short, in case our clock is behind SQS's.
        self._least_age = (PRESUMED_DEATHS - 1) * lease
        self._lock = threading.Lock()
        self._survived: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self._next_trial_at = -math.inf

    def accuse(self, message: Message) -> bool:
        """Whether to treat this receive of `message` as a suspect."""
        receives = earlier_receives(message)
        if receives < PRESUMED_DEATHS:
            return False
        now = time.time()
        with self._lock:
            unknown = 0, first_received_at(message) or now
            harmless, since = self._survived.get(message["MessageId"], unknown)
            return (
                receives - harmless >= PRESUMED_DEATHS
                and now - since >= self._least_age
                and self._next_trial_at <= time.monotonic()
            )

    def note_trial(self) -> None:
        saved_up = time.monotonic() - (MOST_AT_ONCE - 1) * SECONDS_FOR_ONE_MORE
        self._next_trial_at = max(self._next_trial_at, saved_up) + SECONDS_FOR_ONE_MORE

    def note_survival(self, message: Message) -> None:
        """The worker has dealt with this receive and lives, so only later ones can be deaths."""
        with self._lock:
            self._survived[message["MessageId"]] = earlier_receives(message) + 1, time.time()
            self._survived.move_to_end(message["MessageId"])
            if len(self._survived) > _REMEMBERED:
                self._survived.popitem(last=False)
