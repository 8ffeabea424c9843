"""Admission gates: reasons for a worker to take fewer messages than it has room for."""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

log = logging.getLogger("babelqueue.worker")

_SAVED_SECONDS = 0.04
"""Pumps wake late by up to a tick, so a rate limiter keeps that much unused allowance."""
_FREE_TRIALS = 3
"""How often a message may fail as the trial of an open breaker without using an attempt."""
_MOST_PAUSES = 40
"""Such a message waits at most this many times `breaker_pause`."""


class Gate(ABC):
    """`Capacity` calls these methods under its lock."""

    @abstractmethod
    def allowance(self, load: int) -> float:
        """How many more may be admitted now, while the worker holds `load`."""

    def admitted(self, count: int) -> None:  # noqa: B027
        """That many have been handed to the executor."""


class Quota(Gate):
    """`max_messages`."""

    def __init__(self, messages: float) -> None:
        self.left = messages

    def allowance(self, load: int) -> float:
        return self.left

    def admitted(self, count: int) -> None:
        self.left -= count


class RateLimiter(Gate):
    """At most `rate` messages a second."""

    def __init__(self, rate: float, clock: Callable[[], float]) -> None:
        self._rate = rate
        self._clock = clock
        self._tokens = 1.0
        self._at = clock()

    def allowance(self, load: int) -> float:
        now, most = self._clock(), 1 + self._rate * _SAVED_SECONDS
        self._tokens = min(self._tokens + (now - self._at) * self._rate, most)
        self._at = now
        return math.floor(self._tokens)

    def admitted(self, count: int) -> None:
        self._tokens -= count


class CircuitBreaker(Gate):
    """Opens after a run of failures. After each pause, one message runs as a trial."""

    def __init__(self, threshold: int, pause: float, clock: Callable[[], float]) -> None:
        self.is_open = False
        self._threshold = threshold
        self._pause = pause
        self._clock = clock
        self._failures = 0
        self._trial_at = 0.0
        self._trials: Counter[int] = Counter()

    def allowance(self, load: int) -> float:
        return int(not load and not self.is_pausing()) if self.is_open else math.inf

    def is_pausing(self) -> bool:
        return self.is_open and self._clock() < self._trial_at

    def succeeded(self) -> None:
        if self.is_open:
            log.warning("a message succeeded, so the circuit breaker has closed")
        self._failures, self.is_open = 0, False
        self._trials.clear()

    def failed(self) -> None:
        self._failures += 1
        if self._failures >= self._threshold:
            if not self.is_pausing():
                log.error(
                    "taking no messages for %g s, after %d failures in a row",
                    self._pause,
                    self._failures,
                )
            self._trial_at, self.is_open = self._clock() + self._pause, True

    def wait_after_failed_trial(self, body: bytes) -> float | None:
        """How long the message should wait, or None if it uses an attempt.

        Waits grow, so that other messages get their trial. But the message may be at fault, with
        nothing else able to run, so its free trials are limited.
        """
        self._trials[hash(body)] += 1
        if self._trials[hash(body)] > _FREE_TRIALS:
            return None
        return self._pause * min(2 * self._trials.total(), _MOST_PAUSES)
