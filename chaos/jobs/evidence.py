"""All that is known once a run of jobs has ended."""

import math

from msgspec import Struct

from chaos.causes import UNSETTLED_SECONDS, CauseFinder


class Outcome(Struct):
    """What the store says of a tracked job."""

    state: str
    attempts: int = 0
    error: str | None = None
    result: object = None


class Evidence:
    def __init__(self, ledger, history, setup, ticks_until, outcomes=(), batches=(), dead=()):
        """`outcomes` and `batches` are by id. `dead` has the ids of the dead letters."""
        self.ledger, self.history, self.setup = ledger, history, setup
        self.ticks_until = ticks_until
        """Every tick up to this time must have run."""
        self.outcomes, self.batches, self.dead = dict(outcomes), dict(batches), set(dead)
        self.causes = CauseFinder(history)

    def end_of(self, run):
        """When it ended, or else the last moment at which its worker was surely alive."""
        if end := self.ledger.ends.get(run.run):
            return end.at
        kills = [it.start for it in self.history if it.kind == "kill" and run.process in it.victims]
        return max(min(kills, default=run.at), run.at)

    def was_struck(self, run, before=math.inf):
        """Whether a fault met its worker between its admission and its settlement."""
        held_until = min(self.end_of(run) + UNSETTLED_SECONDS, before)
        return bool(self.causes.on_process(run.process, run.entered_at, held_until))

    def store_crashed(self, start, end):
        """Whether a store crashed that does not wait for the disk with every write."""
        return self.setup.defers_writes and any(
            fault.kind == "crash" and fault.start <= end and start <= fault.end
            for fault in self.history
        )
