"""All of a worker's limits. Handlers take from the pools, and the state thread syncs them."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from babelqueue.core.cleartext import digest
from babelqueue.core.limits import ConcurrencyLimit, Limit
from babelqueue.jobs.limits.concurrency import ConcurrencyPool
from babelqueue.jobs.limits.pool import SOONEST_SYNC, Parked, Pool
from babelqueue.jobs.limits.rate import RatePool
from babelqueue.jobs.runs import Run, new_holder
from babelqueue.jobs.store import JobStore
from babelqueue.state.base import Key

MAX_PARKED = 1_000
MAX_PARKED_BODY = 64 * 1024
"""A larger message always waits in the broker."""
_PARKED_AT_MOST = 300.0
"""Some brokers take back a message that is held for very long."""
_KEEP_POOL = 0.1
"""An idle pool is kept this long after a sync, for the jobs that are about to look at it."""
_MOST_SLACK = 5.0
_SLACK_HALF_LIFE = 2.0


def limit_key(limit: Limit, value: object) -> Key:
    """Always a digest, since the value may come from an encrypted field."""
    return Key("limit", digest(f"{limit.scope}\0{limit.period}\0{value}")[:32])


def keys_of(limits: Sequence[Limit], data: dict[str, Any]) -> list[tuple[Limit, Key]]:
    """The narrowest first, so that jobs which one key holds up use none of a wider limit."""
    # Limits of one name may give the same key, as for a transfer from an account to itself.
    by_key = {
        limit_key(limit, limit.key(data) if limit.key else ""): limit
        for limit in sorted(limits, key=lambda limit: (limit.key is None, limit.period))
    }
    return [(limit, key) for key, limit in by_key.items()]


class Limiter:
    def __init__(self, store: JobStore, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._worker = new_holder()
        self._lock = threading.Lock()
        self._pools: dict[Key, Pool] = {}
        self._may_park = MAX_PARKED
        self._slack, self._slack_at = 0.0, 0.0
        self._looked_at = 0.0
        self.next_sync = math.inf
        """When `sync` is next needed, by the monotonic clock."""

    def take(self, run: Run, has_just_asked: bool) -> float | Future[None] | None:
        """The time by which it must start, a future that ends its parking, or None to ask."""
        assert run.limits
        with self._lock:
            at, pools = time.monotonic(), []
            for _, key in run.limits:
                if not (pool := self._pools.get(key)):
                    return None
                if pool.free(at) <= 0 or (pool.parked and run.may_park and not run.was_parked):
                    return self._park(pool, run, at, has_just_asked)
                pools.append(pool)
            run.buckets = [pool.bucket for pool in pools]
            return min([pool.take(at) for pool in pools])

    def give_back(self, run: Run, duration: float | None) -> bool:
        """True if the store should hear of it soon."""
        with self._lock:
            at, is_urgent = time.monotonic(), False
            for position, (limit, key) in enumerate(run.limits or ()):
                if not limit.period:
                    (pool := self._pools[key]).give_back(at, duration)
                    is_urgent |= bool(pool.parked) and not pool.free(at)
                elif duration is None:
                    self._pool(limit, key).refund(run.buckets[position])
            return is_urgent

    def has_parked(self) -> bool:
        with self._lock:
            return any(pool.parked for pool in self._pools.values())

    def free_since(self, run: Run) -> float:
        """Of the first limit of a job that has taken its share."""
        return self._pools[run.limits[0][1]].free_since if run.limits else 0.0

    def note_late_start(self, late_by: float) -> None:
        """A grant ran out before its job could start, so later ones must last longer."""
        at = time.monotonic()
        self._slack = min(2 * max(self._slack_now(at), SOONEST_SYNC) + late_by, _MOST_SLACK)
        self._slack_at = at

    def sync(self, asking: Sequence[Run], upcoming: Sequence[Run]) -> None:
        """Each job's limits are asked in turn, and only as far as they let it pass."""
        is_asking, runs, position = set(asking), [*asking, *upcoming], 0
        pools = self._due()
        while runs or pools:
            with self._lock:
                for run in runs:
                    assert run.limits
                    pool = self._pool(*run.limits[position])
                    (pool.asking if run in is_asking else pool.upcoming).append(run)
                    pools[pool] = None
            position += 1
            runs = [run for run in self._sync(list(pools)) if len(run.limits or ()) > position]
            pools = {}

    def close(self) -> bool:
        """Have the next `sync` give back all that is not in use. False if there is nothing."""
        with self._lock:
            self._looked_at = 0.0
            for pool in self._pools.values():
                pool.drop_unused()
            return bool(self._pools)

    def _park(self, pool: Pool, run: Run, at: float, has_just_asked: bool) -> Future[None] | None:
        if has_just_asked and (late_by := pool.unused_for(at)):
            self.note_late_start(late_by)
            return None
        has_room = len(pool.parked) < pool.park_room and self._may_park > 0
        is_full = at < pool.full_until or bool(pool.parked)
        if not (run.may_park and is_full and (has_room or has_just_asked or run.was_parked)):
            return None
        parked = Parked(run, Future(), at)
        (pool.parked.appendleft if run.was_parked else pool.parked.append)(parked)
        run.was_parked = True
        self._may_park -= 1
        self.next_sync = min(self.next_sync, max(pool.full_until, at))
        return parked.resumed

    def _due(self) -> dict[Pool, None]:
        """The pools that need the store for their own sake. Idle ones are forgotten."""
        due: dict[Pool, None] = {}
        at = time.monotonic()
        if at - self._looked_at < SOONEST_SYNC and at < self.next_sync:
            return due
        with self._lock:
            self._looked_at, self.next_sync, self._may_park = at, math.inf, MAX_PARKED
            for pool in list(self._pools.values()):
                while pool.parked and pool.parked[-1].resumed.cancelled():
                    pool.parked.pop()
                if pool.parked and at - pool.parked[0].since > _PARKED_AT_MOST:
                    pool.parked[0].run.due_at = at + 1
                    pool.resume(1)
                self._may_park -= len(pool.parked)
                if (sync_at := pool.sync_at(at)) is None:
                    if at > pool.keep_until:
                        del self._pools[pool.key]
                    sync_at = at + 1
                elif sync_at <= at:
                    due[pool] = None
                self.next_sync = min(self.next_sync, max(sync_at, at + SOONEST_SYNC / 4))
        return due

    def _sync(self, pools: list[Pool]) -> list[Run]:
        store = self._store
        try:
            # A new pool always writes, and a conflict then brings its record.
            store.read([pool for pool in pools if pool.record])
            at, now = time.monotonic(), store.now()
            with self._lock:
                for pool in pools:
                    pool.may_park, pool.keep_until = self._may_park, at + _KEEP_POOL
                    pool.prepare(at, now, self._slack_now(at))
            store.update(pools, lambda pool: pool.decide(), durable=False)
        except BaseException:
            for pool in pools:
                pool.asking, pool.upcoming = [], []
            raise
        with self._lock:
            at = time.monotonic()
            self.next_sync = min(self.next_sync, at + SOONEST_SYNC)
            return [run for pool in pools for run in pool.apply(at)]

    def _pool(self, limit: Limit, key: Key) -> Pool:
        if not (pool := self._pools.get(key)):
            if isinstance(limit, ConcurrencyLimit):
                pool = ConcurrencyPool(limit, key, self._worker, limit.lease or self._lease)
            else:
                pool = RatePool(limit, key)
            self._pools[key] = pool
        return pool

    def _slack_now(self, at: float) -> float:
        return float(self._slack * 0.5 ** ((at - self._slack_at) / _SLACK_HALF_LIFE))
