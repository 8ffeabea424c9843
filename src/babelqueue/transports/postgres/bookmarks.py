"""Where a consumer's next claim starts, so that it steps over index entries that await a vacuum.

A message can appear before a bookmark: its transaction committed late, or another worker released
it. So a claim starts from the beginning, as a sweep, whenever that takes a small share of the time.
That is nearly always, unless an old snapshot has let many entries pile up.
"""

import time
from collections.abc import Mapping

_SWEEP_SHARE = 0.05
_CHEAP_SWEEP = 0.002
_SLOW_SWEEP = 0.01
_MAX_FLOORS = 16
_COMMIT_TIME = 250_000
"""Microseconds. A row that commits longer than this after it was written waits for a sweep."""


class Bookmarks:
    def __init__(self) -> None:
        self.since = 0
        """The server's time up to which delays, expiries and keys have been dealt with."""
        self.floors: dict[int, int] = {}
        """For each rank of ready messages, the first turn that may be unclaimed."""
        self.sweep_at = 0.0
        self.is_sweep_cheap = True
        self.is_sweep_slow = False

    def note_sweep(self, seconds: float) -> None:
        self.sweep_at = time.monotonic() + seconds / _SWEEP_SHARE
        self.is_sweep_cheap = seconds < _CHEAP_SWEEP
        self.is_sweep_slow = seconds > _SLOW_SWEEP

    def note_upkeep(self, now: int, resume_at: int | None) -> None:
        self.since = now - _COMMIT_TIME if resume_at is None else min(resume_at, now - _COMMIT_TIME)

    def note_claim(self, last_turns: Mapping[int, int], is_full: bool, freed: int | None) -> None:
        """`freed` is the first turn at which the claim made messages ready behind the floors."""
        floors = self.floors
        if freed is not None and is_full:
            reached = max(last_turns, default=None)
            for rank, turn in floors.items():
                if reached is None or rank > reached:
                    floors[rank] = min(turn, freed)
        for rank, turn in last_turns.items():
            floors.pop(rank, None)  # So that the least recently used comes first.
            floors[rank] = turn + 1
        while len(floors) > _MAX_FLOORS:
            del floors[next(iter(floors))]

    def note_return(self, turn: int) -> None:
        """A message is ready again in its old place."""
        self.floors = {rank: min(floor, turn) for rank, floor in self.floors.items()}
