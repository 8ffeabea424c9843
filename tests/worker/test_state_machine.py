"""Random histories of one worker's core, held against docs/reference/guarantees.md."""

import logging
import random
from collections import Counter

import pytest

from babelqueue.exceptions import ConsumerLostError, TransportError
from babelqueue.worker import prefetch
from babelqueue.worker.settings import Settings
from tests.worker.simulation import LEASE, Broker, Clock, Process

MAX_PREFETCH = 40
"""In place of 1,000, so that short histories reach the bound."""
KINDS = ["good"] * 16 + ["fails once"] * 3 + ["fails"]


@pytest.fixture(autouse=True)
def small_and_quiet(monkeypatch, caplog):
    monkeypatch.setattr(prefetch, "MAX_PREFETCH", MAX_PREFETCH)
    caplog.set_level(logging.CRITICAL, "babelqueue")


class History:
    def __init__(self, seed, **settings):
        self.random = random.Random(seed)
        self.clock = Clock()
        queues = [f"q{n}" for n in range(self.random.choice([1, 1, 3, 12]))]
        self.broker = Broker(self.clock, {queue: [] for queue in queues})
        concurrency = self.random.choice([1, 2, 5, 20])
        self.settings = Settings(**{"concurrency": concurrency, "max_attempts": 2, **settings})
        self.runs = Counter()
        self.deaths = self.published = 0
        self.process = Process(self.broker, self.settings, self.runs)

    def publish(self, count, kinds=KINDS, keys=(None, None, b"a", b"b")):
        for _ in range(count):
            queue = self.random.choice(list(self.broker.queues))
            self.broker.publish(queue, self.random.choice(kinds), self.random.choice(keys))
        self.published += count

    def step(self):
        """One thread of the worker makes one move, or a little time passes."""
        process, move = self.process, self.random.random()
        if move < 0.35:
            self.random.choice(process.pumps).turn()
        elif move < 0.55:
            process.start_handlers()
        elif move < 0.97 and process.running:
            if not process.finish_handler(self.random.randrange(100)):
                self.kill()
        elif move >= 0.97:
            self.wait(self.random.choice([0.0001, 0.0001, 0.001, 0.3]))
        self.check()

    def wait(self, seconds):
        self.clock.now += seconds
        self.broker.expire_leases()

    def kill(self):
        self.deaths += 1
        self.wait(LEASE)
        self.process = Process(self.broker, self.settings, self.runs)

    def stop_and_kill(self):
        self.process.worker.stop()
        for pump in self.process.pumps:
            pump.turn()
        self.kill()

    def run_to_the_end(self):
        self.broker.refuses_copies = False
        for _ in range(300_000):
            if not any(self.broker.queues.values()):
                return
            self.step()
        pytest.fail(f"{len(self.broker.rows())} messages never ended")

    def check(self):
        process = self.process
        load = sum(pump._buffer.load for pump in process.pumps)
        assert load - process.blocked() <= self.settings.concurrency + MAX_PREFETCH
        keys = [
            call.delivery.key
            for _, call, _ in process.running
            if call.delivery.key and call.delivery.receipt.holder is call.delivery
        ]
        assert len(keys) == len(set(keys)), "two messages of one key ran at once"
        for _, call, _ in process.running:
            if call.delivery.receipt.crashes and call.delivery.receipt.holder is call.delivery:
                assert len(process.running) == 1, "a crash would be blamed on a message in company"

    def assert_each_ended_as_it_should(self):
        acked, dead = self.broker.acked, self.broker.dead
        assert sorted(row.n for row in acked + dead) == list(range(self.published))
        assert {row.kind for row in acked} <= {"good", "fails once"}
        assert {row.kind for row in dead} <= {"fails", "kills"}


@pytest.mark.parametrize("seed", range(12))
def test_without_faults_each_message_runs_once_an_attempt_and_keys_keep_their_order(seed):
    history = History(seed)
    for _ in range(4):
        history.publish(120)
        for _ in range(history.random.randrange(1000)):
            history.step()
    history.run_to_the_end()
    history.assert_each_ended_as_it_should()
    for row in history.broker.acked + history.broker.dead:
        assert history.runs[row.n] == (1 if row.kind == "good" else 2)
    for key in {row.key for row in history.broker.acked} - {None}:
        numbers = [row.n for row in history.broker.acked if row.key == key]
        assert numbers == sorted(numbers)


@pytest.mark.parametrize("seed", range(12))
def test_outages_stalls_refusals_and_deploys_lose_nothing_and_kill_nothing(seed):
    history = History(seed)
    broker, may_repeat = history.broker, 0
    history.publish(300)
    for _ in range(25):
        for _ in range(history.random.randrange(150)):
            history.step()
        fault = history.random.choice(["away", "lost", "stall", "refusal", "deploy"])
        may_repeat += history.settings.concurrency + MAX_PREFETCH + len(history.process.held())
        if fault == "deploy":
            broker.error = None
            history.stop_and_kill()
        elif fault == "stall":
            history.wait(LEASE)
        elif fault == "refusal":
            broker.refuses_copies = not broker.refuses_copies
        else:
            broker.error = (TransportError if fault == "away" else ConsumerLostError)(fault)
    history.run_to_the_end()
    history.assert_each_ended_as_it_should()
    assert sum(history.runs.values()) <= 2 * history.published + may_repeat


@pytest.mark.parametrize("seed", range(16))
def test_a_killer_is_dead_lettered_alone_within_its_bound(seed):
    history = History(seed)
    history.publish(100, ["good"])
    history.publish(1, ["kills"])
    history.publish(100, ["good"])
    history.run_to_the_end()
    history.assert_each_ended_as_it_should()
    assert history.deaths <= (5 if history.settings.concurrency == 1 else 8)


@pytest.mark.parametrize("concurrency", [1, 20])
def test_no_number_of_deploys_kills_a_long_job(concurrency):
    history = History(0, concurrency=concurrency)
    history.publish(1, ["good"])
    for _ in range(30):
        while not history.process.running:
            history.random.choice(history.process.pumps).turn()
            history.process.start_handlers()
        history.stop_and_kill()
    history.run_to_the_end()
    assert len(history.broker.acked) == 1


@pytest.mark.parametrize("seed", range(6))
def test_all_queues_together_keep_to_the_rate_limit(seed):
    history = History(seed, rate_limit=5, concurrency=20)
    history.publish(40, ["good"], [None])
    history.run_to_the_end()
    # A start may lag behind its admission by one pause of the simulation.
    starts = history.process.started_at
    assert all(later - first >= 3 for first, later in zip(starts, starts[20:], strict=False))


@pytest.mark.parametrize(("handler_ended", "is_given_back"), [(True, False), (False, True)])
def test_a_slow_broker_is_not_taken_for_a_slow_handler(handler_ended, is_given_back):
    history = History(1, concurrency=1)
    process, (pump,) = history.process, history.process.pumps
    process.worker.pace.seconds = 0.01
    history.publish(1, ["good"], [None])
    pump.turn()
    process.start_handlers()
    if handler_ended:
        process.finish_handler(0)
    history.wait(5)  # the pump was away at the broker
    history.publish(1, ["good"], [None])
    pump.turn()
    pump.turn()
    assert (history.broker.rows()[-1].holder is None) == is_given_back


def test_a_pump_that_is_away_at_its_broker_holds_up_no_other():
    history = History(0, concurrency=1)
    away, other = history.process.pumps[:2]
    for queue in list(history.broker.queues)[1:2] * 3:
        history.broker.publish(queue, "good", None)
    other.turn()
    away.turn()  # finds no room, and is first in line
    for _ in range(6):
        history.process.start_handlers()
        if history.process.running:
            history.process.finish_handler(0)
        history.wait(0.2)
        other.turn()
    assert len(history.broker.acked) == 3


def test_a_suspect_that_no_handler_would_see_is_not_isolated():
    history = History(1, concurrency=5, on_unknown_urn="release")
    history.publish(3, ["good"], [None])
    theirs = history.broker.rows()[0]
    theirs.body, theirs.lapses = b'{"job":"urn:theirs"}', 5
    history.process.pumps[0].turn()
    assert len(history.process.held()) == 3
