"""Each engine against a plain list, under random use and a clock that the test moves."""

import itertools
import time
from dataclasses import dataclass
from unittest import mock

import psycopg
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from babelqueue import BabelQueue, QueueFull
from babelqueue.backends.postgres import schema
from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.envelope.summary import summarize
from babelqueue.transports.registry import transport_for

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
    was_delayed: bool = False


class QueueMachine(RuleBasedStateMachine):
    def __init__(self, app, clock):
        super().__init__()
        self.app, self.clock = app, clock
        self.consumer = app.transport.open(app.queue)
        self.pending, self.receipts, self.dead, self.expired = [], [], 0, 0

    @property
    def now(self):
        return self.clock.now

    def teardown(self):
        self.consumer.close()

    def expected_of(self, free, limit, ids):
        return sorted(free, key=lambda m: -m.priority)[:limit]

    def take(self, limit):
        return self.consumer.reserve(limit, 0)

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
            self.pending[-1].was_delayed = bool(delay)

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
        reserved = self.take(limit)
        ids = [summarize(delivery.body).id for delivery in reserved]
        expected = self.expected_of(free, limit, ids)
        assert ids == [m.id for m in expected]
        for message, delivery in zip(expected, reserved, strict=True):
            message.holder, message.leased_until = delivery, self.now + LEASE
        self.receipts += reserved

    @precondition(lambda self: self.receipts)
    @rule(back=st.integers(0, 3), action=st.sampled_from(Action), delay=st.sampled_from([0, 4]))
    def settle(self, back, action, delay):
        delivery = self.receipts[-1 - back % len(self.receipts)]
        queue = {Action.RETRY: self.app.queue, Action.DEAD_LETTER: f"{self.app.queue}.dlq"}.get(
            action
        )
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
                message.was_delayed |= bool(delay)

    @rule()
    def renew(self):
        held = {m.holder: m for m in self.pending if m.holder}
        assert self.consumer.renew(self.receipts) == [d for d in self.receipts if d not in held]
        for message in held.values():
            message.leased_until = self.now + LEASE

    @rule(seconds=st.sampled_from([3, 5, 11]))
    def wait(self, seconds):
        self.clock.move(seconds)

    @invariant()
    def counts_agree(self):
        self.expire()
        waiting = [m.due <= self.now for m in self.pending if not m.holder]
        stats = self.app.stats()
        assert (stats.ready, stats.delayed) == (sum(waiting), len(waiting) - sum(waiting))
        assert stats.in_flight == len(self.pending) - len(waiting)
        assert (stats.dead, stats.expired) == (self.dead, self.expired)


class PostgresMachine(QueueMachine):
    def expected_of(self, free, limit, ids):
        """A message whose delay has ended may come anywhere within its priority."""
        on_time = iter(super().expected_of([m for m in free if not m.was_delayed], limit, ids))
        by_id = {m.id: m for m in free}
        expected = [by_id[id] if by_id[id].was_delayed else next(on_time) for id in ids]
        by_priority = super().expected_of(free, limit, ids)
        assert [m.priority for m in expected] == [m.priority for m in by_priority]
        return expected

    def take(self, limit):
        self.consumer._bookmarks.sweep_at = 0  # Sweeps go by the real clock.
        return super().take(limit)


class Clock:
    now = 1_000_000.0

    def move(self, seconds):
        self.now += seconds


class ServerClock(Clock):
    def __init__(self, connection, table):
        self.connection, self.table = connection, table
        connection.execute(f"CREATE TABLE {table} AS SELECT {self.now * 1e6}::bigint AS at")

    def move(self, seconds):
        super().move(seconds)
        self.connection.execute(f"UPDATE {self.table} SET at = {self.now * 1e6}")


def run(make_machine, examples):
    chosen = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        stateful_step_count=40,
    )
    run_state_machine_as_test(make_machine, settings=chosen)


def test_the_embedded_queue_does_what_the_model_does():
    clock, url = Clock(), f"memory://?retry_after={LEASE}"
    with mock.patch.object(time, "time", lambda: clock.now):
        run(lambda: QueueMachine(BabelQueue(url, max_pending=MAX_PENDING), clock), 60)


def test_postgres_does_what_the_model_does(server_url, queue, monkeypatch):
    def machine():
        app = BabelQueue(transport=transport, queue=next(names), max_pending=MAX_PENDING)
        return PostgresMachine(app, clock)

    server, table, names = server_url("postgres"), f'public."{queue}"', map(str, itertools.count())
    monkeypatch.setitem(schema._MACROS, "now", f"(SELECT at FROM {table})")
    with (
        psycopg.connect(server, autocommit=True) as connection,
        transport_for(f"{server}?schema={queue}&retry_after={LEASE}") as transport,
    ):
        clock = ServerClock(connection, table)
        run(machine, 40)
