"""A run in which nodes are killed, and stay dead until the others have done the work."""

import time
from contextlib import ExitStack, contextmanager
from itertools import cycle

from chaos.faults import Faults
from chaos.messages import MAX_ATTEMPTS
from chaos.run import START_SECONDS, Run

DOWN_SECONDS = 15
"""For this long, messages are published while a node is dead. Kafka gives up on one after 9 s."""
FAILOVER_SECONDS = 60
"""How long the other nodes then have to finish all that was published."""
_STEP_SECONDS = 0.1


class ClusterFaults(Faults):
    def __init__(self, setup, producers, consumers):
        super().__init__(setup, producers, consumers)
        self._roles = cycle(setup.roles)

    @contextmanager
    def crash_node(self, before):
        """Kills the node that has the next of the setup's `roles`, once `before` has returned.

        Only the kill is recorded, so the node's absence and its return excuse no duplicate.
        """
        with self._broker_fault_lock:
            node = getattr(self._setup, next(self._roles))()
            before()
            with self._recording("crash node", self._everyone):
                self._setup.kill(node)
            yield


class ClusterRun(Run):
    faults_class = ClusterFaults
    _outage = _return = None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._stalls = []

    def finish(self):
        verdict = super().finish()
        verdict.problems += self._stalls
        return verdict

    def _inject(self, pool, fault, draw, done, share, at_once):
        if fault != self.faults.crash_node:
            if self._outage and not at_once:
                self._outage.result()
            return super()._inject(pool, fault, draw, done, share, at_once)
        if self._return:
            self._return.result()  # A cluster of three promises nothing with two nodes away.
        outage = ExitStack()
        outage.enter_context(fault(lambda: self._get_busy((done + 1.5) * share, share / 10)))
        self._outage = pool.submit(self._work_without_the_node, outage, (done + 2) * share)
        self._return = pool.submit(self._bring_back_the_node)
        return self._return

    def _get_busy(self, limit, runs):
        """So that the kill meets work in progress."""
        self.ledger.catch_up()
        self.allow_publishing(limit)
        self._wait_for_runs(len(self.ledger.handled) + runs, START_SECONDS)

    def _work_without_the_node(self, outage, limit):
        with outage:
            start, steps = self.publish_limit, round(DOWN_SECONDS / _STEP_SECONDS)
            for step in range(1, steps + 1):
                time.sleep(_STEP_SECONDS)
                self.allow_publishing(start + (limit - start) * step / steps)
            deadline = time.monotonic() + FAILOVER_SECONDS
            while (left := self._unfinished()) and time.monotonic() < deadline:
                time.sleep(0.5)
        if left:
            self._stalls.append(f"{len(left):,} waited for a dead node, such as {sorted(left)[:5]}")

    def _bring_back_the_node(self):
        self._outage.result()
        self.setup.revive()

    def _unfinished(self):
        ledger = self.ledger
        ledger.catch_up()
        spent = {run.number for run in ledger.runs if run.attempts >= MAX_ATTEMPTS - 1}
        return set(range(self.publish_limit)) - (ledger.accepted & (ledger.handled | spent))
