"""The engine against a plain list, under random use and a clock that the test moves."""

import time
from dataclasses import dataclass
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from babelqueue import BabelQueue, QueueFull
from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.envelope.summary import summarize

LEASE, MAX_PENDING = 10, 5


@dataclass(eq=False)
class Modelled:
    id: str
    priority: int
    due: float
    expires: float
    key: str | None
    dedupe_key: str | None
    holder: object = None
    leased_until: float = 0


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = 1_000_000.0
        self.clock = mock.patch.object(time, "time", lambda: self.now)
        self.clock.start()
        self.app = BabelQueue(f"memory://?retry_after={LEASE}", max_pending=MAX_PENDING)
        self.consumer = self.app.transport.open("default")
        self.pending, self.receipts, self.dead, self.expired = [], [], 0, 0

    def teardown(self):
        self.clock.stop()

    def expire(self):
        late = [m for m in self.pending if m.expires <= self.now and not m.holder]
        self.pending = [m for m in self.pending if m not in late]
        self.expired += len(late)

    @rule(
        priority=st.integers(-1, 1),
        delay=st.sampled_from([0, 0, 4]),
        ttl=st.sampled_from([None, None, 7]),
        key=st.sampled_from([None, "a", "b"]),
        dedupe_key=st.sampled_from([None, None, "x"]),
    )
    def publish(self, priority, delay, ttl, key, dedupe_key):
        options = {"priority": priority, "delay": delay, "ttl": ttl, "key": key, "timeout": 0}
        earlier = [m.id for m in self.pending if dedupe_key and m.dedupe_key == dedupe_key]
        if not earlier and len(self.pending) == MAX_PENDING:
            with pytest.raises(QueueFull):
                self.app.publish("urn:x", {}, dedupe_key=dedupe_key, **options)
            return
        message_id = self.app.publish("urn:x", {}, dedupe_key=dedupe_key, **options)
        if earlier:
            assert [message_id] == earlier
        else:
            due, expires = self.now + delay, self.now + (ttl or 1e9)
            self.pending.append(Modelled(message_id, priority, due, expires, key, dedupe_key))

    @rule(limit=st.integers(1, 3))
    def reserve(self, limit):
        for message in self.pending:
            if message.leased_until <= self.now:
                message.holder = None
        self.expire()
        free = [
            m
            for at, m in enumerate(self.pending)
            if not m.holder and m.due <= self.now
            if m.key is None or all(m.key != ahead.key for ahead in self.pending[:at])
        ]
        expected = sorted(free, key=lambda m: -m.priority)[:limit]
        reserved = self.consumer.reserve(limit, 0)
        assert [summarize(delivery.body).id for delivery in reserved] == [m.id for m in expected]
        for message, delivery in zip(expected, reserved, strict=True):
            message.holder, message.leased_until = delivery, self.now + LEASE
        self.receipts += reserved

    @precondition(lambda self: self.receipts)
    @rule(back=st.integers(0, 3), action=st.sampled_from(Action), delay=st.sampled_from([0, 4]))
    def settle(self, back, action, delay):
        delivery = self.receipts[-1 - back % len(self.receipts)]
        queue = {Action.RETRY: "default", Action.DEAD_LETTER: "default.dlq"}.get(action)
        copy = queue and Outgoing(queue, delivery.body, summarize(delivery.body), delay=delay)
        failures = self.consumer.settle([Settlement(action, delivery, copy, delay)])
        ours = [m for m in self.pending if m.holder is delivery]
        assert len(failures) == 1 - len(ours)
        for message in ours:
            if action in (Action.ACK, Action.DEAD_LETTER):
                self.pending.remove(message)
                self.dead += action is Action.DEAD_LETTER
            elif action is not Action.LEAVE:
                message.holder, message.due = None, self.now + delay

    @rule()
    def renew(self):
        held = {m.holder: m for m in self.pending if m.holder}
        assert self.consumer.renew(self.receipts) == [d for d in self.receipts if d not in held]
        for message in held.values():
            message.leased_until = self.now + LEASE

    @rule(seconds=st.sampled_from([3, 5, 11]))
    def wait(self, seconds):
        self.now += seconds

    @invariant()
    def counts_agree(self):
        self.expire()
        waiting = [m.due <= self.now for m in self.pending if not m.holder]
        stats = self.app.stats()
        assert (stats.ready, stats.delayed) == (sum(waiting), len(waiting) - sum(waiting))
        assert stats.in_flight == len(self.pending) - len(waiting)
        assert (stats.dead, stats.expired) == (self.dead, self.expired)


TestQueueMachine = QueueMachine.TestCase
TestQueueMachine.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, stateful_step_count=40
)
