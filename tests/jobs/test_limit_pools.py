"""Random histories of several workers' pools, on a fake clock."""

import random

import pytest

from babelqueue import ConcurrencyLimit, RateLimit
from babelqueue.jobs.limits.concurrency import ConcurrencyPool
from babelqueue.jobs.limits.rate import RatePool
from babelqueue.jobs.runs import Run
from babelqueue.state.base import Key, Put, Record

KEY = Key("limit", "k")


class History:
    """Each sync is split into its steps, between which anything may happen."""

    def __init__(self, seed, pools):
        self.random, self.pools, self.now = random.Random(seed), pools, 1_000.0
        self.record, self.expires_at = None, 0.0
        self.syncs, self.running, self.starts = {}, [], []

    def step(self):
        self.now += self.random.choice([0, 0, 0.001, 0.02])
        pool, action = self.random.choice(self.pools), self.random.random()
        if action < 0.3 and pool.free(self.now) > 0:
            assert pool.take(self.now) > self.now
            self.running.append(pool)
            self.starts.append(self.now)
        elif action < 0.45 and pool in self.running:
            self.running.remove(pool)
            pool.give_back(self.now, 0.05)
        elif next(self.syncs.setdefault(pool, self.sync(pool)), True):
            del self.syncs[pool]

    def sync(self, pool):
        pool.sync_at(self.now)
        for runs in (pool.asking, pool.upcoming):
            runs += [Run(None, "q", "u", "i", 0, 1, 0, 0)] * self.random.choice([0, 0, 1, 3])
        pool.record = self.stored()
        yield
        pool.prepare(self.now, self.now, 0)
        while write := pool.decide():
            yield
            if is_applied := write.if_version == getattr(self.stored(), "version", b""):
                self.record = None
                if isinstance(write, Put):
                    self.record = Record(write.value, self.random.randbytes(8))
                    self.expires_at = self.now + write.ttl
            pool.record = self.stored()
            if is_applied:
                break
        yield
        pool.apply(self.now)

    def stored(self):
        return self.record if self.now < self.expires_at else None


@pytest.mark.parametrize("seed", range(10))
def test_no_history_passes_a_concurrency_limit(seed):
    limit = ConcurrencyLimit(1 + seed % 3)
    history = History(seed, [ConcurrencyPool(limit, KEY, worker, 90) for worker in (1, 2, 3)])
    for _ in range(5_000):
        history.step()
        assert len(history.running) <= limit.count
    assert len(history.starts) > 50


@pytest.mark.parametrize("seed", range(10))
def test_no_history_passes_a_rate_limit(seed):
    limit = RateLimit(f"{1 + seed}/2s")
    history = History(seed, [RatePool(limit, KEY) for _ in range(3)])
    for _ in range(5_000):
        history.step()
    starts = history.starts
    assert len(starts) > 5 * limit.count
    assert all(b - a > 2 for a, b in zip(starts, starts[limit.count :], strict=False))


@pytest.mark.parametrize("seed", range(5))
def test_a_concurrency_limit_holds_again_once_a_stalled_workers_job_has_ended(seed):
    stalled, other = [ConcurrencyPool(ConcurrencyLimit(1), KEY, worker, 10) for worker in (1, 2)]
    history = History(seed, [stalled])

    def start_on(pool):
        while not pool.free(history.now):
            list(history.sync(pool))
        pool.take(history.now)

    start_on(stalled)
    history.now += 11
    start_on(other)
    list(history.sync(stalled))
    stalled.give_back(history.now, 11)
    assert not stalled.free(history.now)
    history.pools, history.running = [stalled, other], [other]
    for _ in range(2_000):
        history.step()
        assert len(history.running) <= 1
    assert len(history.starts) > 20


def test_one_slow_job_does_not_spread_out_the_quick_ones_behind_it():
    pool = ConcurrencyPool(ConcurrencyLimit(1), KEY, 1, 90)
    history = History(0, [pool])
    while not pool.free(history.now):
        list(history.sync(pool))
    pool.take(history.now)
    pool.give_back(history.now, 0.01)
    pool.take(history.now)
    list(history.sync(pool))
    history.now += 10
    pool.asking = waiting = [Run(None, "q", "u", "i", 0, 1, 0, 0) for _ in range(100)]
    list(history.sync(pool))
    assert all(4 < run.due_at - history.now < 7 for run in waiting)
