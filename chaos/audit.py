"""Checks the ledger and the dead letters against docs/reference/guarantees.md."""

import json
import math
from collections import Counter, defaultdict

from msgspec import Struct

from babelqueue.worker.isolation import SUSPECT_LAPSES
from chaos.causes import CauseFinder, DuplicateCount
from chaos.messages import MAX_ATTEMPTS, always_fails, is_intact

FATAL_FAULTS = 5
SLOW_CALL_SECONDS = 1
UNREADABLE = -1
"""The number given to a dead letter whose own number cannot be read."""


class DeadLetter(Struct):
    number: int
    send: str
    intact: bool

    @classmethod
    def read(cls, body):
        record = json.loads(body)
        number = record.get("data", {}).get("n", UNREADABLE)
        send = record.get("trace_id", "")
        return cls(number, send, is_intact(number, send, body))


class Audit:
    """Identifies a message by `(send, number)`: the publish call that sent it, and its number."""

    def __init__(self, ledger, letters, history, setup):
        self._ledger, self._letters, self._history, self._setup = ledger, letters, history, setup
        self._causes = CauseFinder(history)
        self._runs = defaultdict(list)
        for run in sorted(ledger.runs, key=lambda run: run.at):
            self._runs[run.send, run.number].append(run)
        self._copies = Counter((each.send, each.number) for each in letters if each.intact)
        self._lost = ledger.accepted - ledger.handled - {letter.number for letter in letters}
        self._altered = {each.number for each in [*ledger.runs, *letters] if not each.intact}
        self._healthy_dead = [message for message in self._copies if not always_fails(message[1])]
        self._resent = Counter()
        self._repeats = self._explain_repeats()
        self._extra_letters = self._explain_extra_letters()
        self._republished = self._find_republished()

    def problems(self):
        findings = {
            "lost": self._lost,
            "altered": self._altered,
            "dead-lettered without cause": [
                message[1] for message in self._healthy_dead if not self._met_enough_faults(message)
            ],
            "repeated beyond the bound": self._repeats.unexplained,
            "dead-lettered again beyond the bound": self._extra_letters.unexplained,
            "published again without cause": [
                number for send, number in self._republished if not self._interruptions(send)
            ],
        }
        return [
            f"{len(numbers):,} {what}, such as {sorted(numbers)[:5]}"
            for what, numbers in findings.items()
            if numbers
        ]

    def figures(self):
        return {
            "faults": len(self._history),
            "accepted": len(self._ledger.accepted),
            "lost or altered": len(self._lost | self._altered),
            "healthy but dead": len(self._healthy_dead),
            "repeated": self._repeats.total(),
            "most by one fault on one worker": max(self._repeats.by_cause.values(), default=0),
            "published twice": len(self._republished) + self._resent.total(),
            "extra dead letters": self._copies.total() - len(self._copies),
        }

    def _explain_repeats(self):
        duplicates = DuplicateCount()
        pairs = [pair for runs in self._runs.values() for pair in _repeats_among(runs)]
        for earlier, later in sorted(pairs, key=lambda pair: pair[0].at):
            message = earlier.send, earlier.number
            if self._setup.resends and self._resent[message] < self._interruptions(earlier.send):
                self._resent[message] += 1
                continue
            causes = self._causes.before_settlement(earlier, later.at)
            # A worker that wakes from a stall still runs what it had started, after its successor.
            causes += self._causes.active_on_process(later.process, earlier.at, earlier.at)
            if self._setup.copies:  # A copy and its original can both run where nothing struck.
                causes += self._causes.on_any_process(self._ledger.sent[earlier.send].at, later.at)
            if self._setup.rebalances and earlier.failed and self._causes.was_refusing(earlier):
                causes += self._causes.on_any_process(earlier.at, later.at)
            duplicates.attribute(earlier.number, causes)
        return duplicates

    def _explain_extra_letters(self):
        duplicates = DuplicateCount()
        for message, count in self._copies.items():
            runs, causes = self._runs[message], []
            if not self._setup.moves_dead_letters:
                causes += [
                    cause for run in reversed(runs) for cause in self._causes.before_settlement(run)
                ]
            if self._setup.copies and runs:
                causes += self._causes.on_any_process(self._ledger.sent[message[0]].at, runs[-1].at)
            for _ in range(count - 1 - self._resent[message]):
                duplicates.attribute(message[1], causes)
        return duplicates

    def _find_republished(self):
        """Messages that arrived though their call did not confirm them, and so were sent again."""
        confirmed = self._ledger.confirmed
        return [
            (send, number)
            for send, number in self._runs.keys() | self._copies.keys()
            if send not in confirmed or number not in confirmed[send].numbers
        ]

    def _interruptions(self, send):
        sent, confirmed = self._ledger.sent[send], self._ledger.confirmed.get(send)
        end = confirmed.at if confirmed else math.inf
        # Only a call that had to wait can have suffered from a fault that was already over.
        find = (
            self._causes.on_process
            if end - sent.at > SLOW_CALL_SECONDS
            else self._causes.active_on_process
        )
        return len(find(sent.process, sent.at, end))

    def _met_enough_faults(self, message):
        """Whether it met five faults, three of them on a worker that held nothing else."""
        isolated = [run for run in self._runs[message] if run.isolated]
        if not isolated:
            return False
        own = {
            causes[0].fault for run in isolated if (causes := self._causes.before_settlement(run))
        }
        before = self._causes.on_any_process(self._ledger.sent[message[0]].at, isolated[0].at)
        struck = own | {cause.fault for cause in before}
        return len(own) >= FATAL_FAULTS - SUSPECT_LAPSES and len(struck) >= FATAL_FAULTS


def _repeats_among(runs):
    """Pairs of a run and its repeat. A duplicated message gives one pair, not one an attempt."""
    alike, pairs = defaultdict(list), []
    for run in runs:
        # Where a lease expiry uses an attempt, a repeat has a higher count than its original.
        same = alike[min(run.attempts, MAX_ATTEMPTS - 1) if run.failed else None]
        if len(same) > len(pairs):
            pairs.append((same[-1], run))
        same.append(run)
    return pairs
