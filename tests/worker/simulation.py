"""A broker, a clock and handler threads that move only when a test says so."""

import json
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.core.middleware import Chain
from babelqueue.core.routes import Routes
from babelqueue.exceptions import LeaseLostError, TransportError
from babelqueue.transports.consumer import Consumer, CrashCounter
from babelqueue.worker.policy import Policy
from babelqueue.worker.worker import Worker

URN = "urn:job"
LEASE = 30.0


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@dataclass(eq=False)
class Row:
    n: int
    kind: str
    key: bytes | None
    body: bytes
    due: float = 0.0
    lapses: int = 0
    crashes: int = 0
    holder: Delivery | None = None
    expires_at: float = 0.0


@dataclass
class Broker:
    """It hands out a key's messages in order and to one consumer, many at a time, as Kafka does."""

    clock: Clock
    queues: dict[str, list[Row]]
    acked: list[Row] = field(default_factory=list)
    dead: list[Row] = field(default_factory=list)
    error: Exception | None = None
    """What its next call raises."""
    refuses_copies: bool = False
    numbers: count = field(default_factory=count)
    traits = Traits(name="fake", renew_every=LEASE / 3, features=frozenset({Feature.ORDERED_KEYS}))

    def publish(self, queue, kind, key):
        n = next(self.numbers)
        body = json.dumps({"job": URN, "data": {"n": n, "kind": kind}, "attempts": 0}).encode()
        self.queues[queue].append(Row(n, kind, key and key + queue.encode(), body))

    def open(self, queue):
        return FakeConsumer(self, self.queues[queue])

    def rows(self):
        return [row for rows in self.queues.values() for row in rows]

    def expire_leases(self):
        for row in self.rows():
            if row.holder and row.expires_at <= self.clock.now:
                row.holder, row.lapses = None, row.lapses + 1


class RowCounter(CrashCounter):
    def read(self, delivery):
        return delivery.receipt.crashes

    def write(self, delivery, count):
        delivery.receipt.crashes = count


class FakeConsumer(Consumer):
    crash_counter = RowCounter()

    def __init__(self, broker, rows):
        self.broker, self.rows, self.ours = broker, rows, set()

    def reserve(self, limit, wait):
        assert limit > 0
        self._fail_if_told()
        now, reserved, closed_keys = self.broker.clock.now, [], set()
        for row in self.rows:
            if len(reserved) == limit:
                break
            if row.holder in self.ours:
                continue
            if row.holder or row.due > now or row.key in closed_keys:
                closed_keys |= {row.key} - {None}
                continue
            row.holder = Delivery(row.body, row, key=row.key, lapses=row.lapses)
            row.expires_at = now + LEASE
            reserved.append(row.holder)
        self.ours.update(reserved)
        return reserved

    def renew(self, held):
        self._fail_if_told()
        for delivery in held:
            if delivery.receipt.holder is delivery:
                delivery.receipt.expires_at = self.broker.clock.now + LEASE
        return [delivery for delivery in held if delivery.receipt.holder is not delivery]

    def settle(self, batch):
        self._fail_if_told()
        failures = []
        for each in batch:
            row = each.delivery.receipt
            assert each.delivery in self.ours, "a receipt was used twice, or on another consumer"
            if row.holder is not each.delivery:
                failures.append(Failure(each, LeaseLostError("lost")))
            elif each.copy and self.broker.refuses_copies:
                failures.append(Failure(each, TransportError("refused")))
                continue
            elif each.action in (Action.ACK, Action.DEAD_LETTER):
                self.rows.remove(row)
                (self.broker.acked if each.action is Action.ACK else self.broker.dead).append(row)
            else:
                row.holder, row.due = None, self.broker.clock.now + each.delay
                if each.copy:
                    row.body, row.lapses = each.copy.body, 0
            self.ours.remove(each.delivery)
        return failures

    def close(self):
        pass

    def _fail_if_told(self):
        error, self.broker.error = self.broker.error, None
        if error:
            raise error


class Process:
    """A real worker, whose pumps and handler threads are stepped by hand."""

    def __init__(self, broker, settings, runs):
        self.broker, self.settings, self.runs = broker, settings, runs
        routes = Routes({"retry_backoff": 1})
        routes.add(URN, self._handle, {})
        policies = [Policy(q, "dead", routes, settings, broker.traits) for q in broker.queues]
        self.worker = Worker(broker, policies, settings, Chain(), lambda: None, clock=broker.clock)
        self.offers = deque()
        self.pumps = self.worker.make_pumps(lambda buffer, n: self.offers.extend([buffer] * n))
        self.running = []
        """(buffer, call, when it started) for each busy thread."""
        self.started_at = []

    def start_handlers(self):
        while self.offers and len(self.running) < self.settings.concurrency:
            buffer = self.offers.popleft()
            self._begin(buffer, buffer.take())

    def finish_handler(self, position):
        """False if it killed the process instead."""
        buffer, call, started = self.running[position % len(self.running)]
        if call.delivery.receipt.kind == "kills":
            return False
        self.running.remove((buffer, call, started))
        settlement = buffer.dispatcher.run(call, None)
        self.worker.pace.record(started)
        self._begin(buffer, buffer.finish(settlement))
        return True

    def held(self):
        return [delivery for pump in self.pumps for delivery in pump._session.held]

    def blocked(self):
        return sum(pump._buffer.blocked for pump in self.pumps)

    def _begin(self, buffer, delivery):
        while delivery:
            outcome = buffer.dispatcher.begin(delivery)
            if not isinstance(outcome, Settlement):
                self.running.append((buffer, outcome, self.broker.clock.now))
                self.started_at.append(self.broker.clock.now)
                return
            delivery = buffer.finish(outcome)

    def _handle(self, data, meta, envelope):
        self.runs[data["n"]] += 1
        if data["kind"] == "fails" or (data["kind"] == "fails once" and not envelope["attempts"]):
            raise RuntimeError
