import asyncio
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from babelqueue import BabelQueue, ConcurrencyLimit, RateLimit, current_job
from babelqueue.core.messages import Action
from babelqueue.core.middleware import Middleware
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.jobs.limits.limiter import Limiter, keys_of
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.testing import drain
from tests.jobs.starts import Starts
from tests.support import wait_until


class Overlap:
    """A handler that notes how many of each key ran at once."""

    def __init__(self, seconds):
        self.seconds, self.lock = seconds, threading.Lock()
        self.running, self.most, self.done = Counter(), Counter(), []

    def __call__(self, data):
        key = data.get("key")
        with self.lock:
            self.running[key] += 1
            self.most[key] = max(self.most[key], self.running[key])
        time.sleep(self.seconds)
        with self.lock:
            self.running[key] -= 1
            self.done.append(current_job().attempt)


class PutBacks(Middleware):
    def __init__(self):
        self.counts = Counter()

    def concluded(self, queue, settlement, call):
        if settlement.action is Action.RELEASE and not settlement.resumed:
            self.counts[settlement.delivery.body] += 1


def test_a_rate_limit_holds_in_every_window_across_workers(site, urn, monkeypatch):
    starts = Starts(monkeypatch)
    for _ in range(3):
        app = site.app(concurrency=4, max_attempts=1)
        app.register(urn, lambda data: starts.note(), limits=[RateLimit("20/s")])
        site.work(app)
    app.publish_many(urn, [{}] * 70)
    wait_until(lambda: len(starts) == 70)
    assert starts.shortest_span(21) > 0.9
    assert app.stats().dead == 0


def test_a_backlog_behind_a_limit_is_put_back_once_and_holds_up_nothing_else(local, urn):
    app, limited, free = local.app(), [], []
    app.register(urn, limited.append, limits=[RateLimit("2/min", key=lambda data: data["key"])])
    app.register("urn:free", free.append)
    app.middlewares.add(put_backs := PutBacks())
    app.publish_many(urn, [{"key": "hot"}] * 3_000)
    app.publish(urn, {"key": "other"})
    app.publish("urn:free", {})
    local.work(app)
    wait_until(lambda: free and app.stats().delayed == 2_998 and len(limited) == 3)
    assert limited == [{"key": "hot"}] * 2 + [{"key": "other"}]
    assert set(put_backs.counts.values()) == {1}
    due = sorted(each.due_at for each in app.storage.messages(app.queue, "delayed"))
    assert due[0] > time.time() + 30 and 30 < (due[-1] - due[0]) / (len(due) - 1) < 33


def test_jobs_that_go_back_unstarted_keep_their_turns(local, urn):
    app, gate = local.app(), local.gate()
    app.register(urn, lambda data: None, limits=[RateLimit("1/min")])
    app.register("urn:slow", lambda data: gate.wait())
    app.publish_many(urn, [{}] * 1_000)
    app.publish("urn:slow", {})
    app.publish_many(urn, [{}] * 1_000)
    local.work(app)
    wait_until(lambda: app.stats().in_flight == 1 and app.stats().delayed >= 999)
    gate.set()
    wait_until(lambda: app.stats().delayed == 1_999)
    due = [each.due_at for each in app.storage.messages(app.queue, "delayed", limit=2_000)]
    assert max(due) - min(due) < 1_999 * 64


def test_drain_does_not_wait_for_a_limit(local, urn):
    app, ran = local.app(), []
    app.job(urn, limits=[RateLimit("1/h")])(ran.append).enqueue_many([{}] * 3)
    assert (drain(app), len(ran)) == (3, 3)


def test_a_concurrency_limit_holds_for_each_key_across_workers(site, urn):
    overlap = Overlap(0.02)
    limit = ConcurrencyLimit(2, key=lambda data: data["key"])
    for _ in range(3):
        app = site.app(concurrency=6, max_attempts=1)
        app.register(urn, overlap, limits=[limit])
        site.work(app)
    app.publish_many(urn, ({"key": n % 3} for n in range(120)))
    wait_until(lambda: len(overlap.done) == 120, 60)
    assert (max(overlap.most.values()), set(overlap.done)) == (2, {1})


def test_a_named_limit_is_shared_by_handlers_and_an_async_job_waits_too(local, urn):
    running, most = [], []

    async def handler(data):
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.005)
        running.pop()

    app = local.app(concurrency=20)
    for name in "ab":
        app.register(urn + name, handler, limits=[ConcurrencyLimit(3, name="api")])
        app.publish_many(urn + name, [{}] * 30)
    local.work(app)
    wait_until(lambda: len(most) == 60)
    assert max(most) == 3


def test_a_waiting_job_holds_no_thread_and_stays_queued(local, urn):
    app, gate, free = local.app(concurrency=2), local.gate(), []
    job = app.job(urn, track=True, limits=[ConcurrencyLimit(1)])(lambda data: gate.wait())
    app.register("urn:free", free.append)
    handles = job.enqueue_many([{}] * 5)
    app.publish_many("urn:free", [{}] * 5)
    local.work(app)
    wait_until(lambda: len(free) == 5)
    states = lambda: Counter(handle.status().state for handle in handles)  # noqa: E731
    wait_until(lambda: states() == {"running": 1, "queued": 4})
    gate.set()
    assert [handle.result(60) for handle in handles] == [True] * 5


def test_a_waiting_job_runs_after_a_long_outage_of_the_store(local, urn, monkeypatch):
    monkeypatch.setattr("babelqueue.state.thread._IDLE_SECONDS", 0.01)
    ran, gate, failures = [], local.gate(), []
    holder, waiter = local.app(), local.app(queue=f"{local.queue}-2")
    holder.register(urn, lambda data: (ran.append(1), gate.wait()), limits=[ConcurrencyLimit(1)])
    waiter.register(urn, lambda data: ran.append(2), limits=[ConcurrencyLimit(1)])
    sync = Limiter.sync

    def fails_for_a_while(limiter, asking, upcoming):
        if limiter.has_parked() and len(failures) < 4:
            failures.append(TransportError("it is down"))
            raise failures[-1]
        sync(limiter, asking, upcoming)

    monkeypatch.setattr(Limiter, "sync", fails_for_a_while)
    for app in (holder, waiter):
        app.publish(urn, {})
        local.work(app)
        wait_until(lambda: ran)
    wait_until(lambda: len(failures) == 4)
    gate.set()
    wait_until(lambda: ran == [1, 2])


def test_a_busy_worker_gives_another_its_turn(local, urn):
    busy, other, ran = local.app(concurrency=2), local.app(queue="other"), []
    busy.register(urn, lambda data: ran.append(time.sleep(0.01)), limits=[ConcurrencyLimit(1)])
    other.register(urn, lambda data: ran.append("other"), limits=[ConcurrencyLimit(1)])
    busy.publish_many(urn, [{}] * 2_000)
    local.work(busy)
    wait_until(lambda: ran)
    other.publish(urn, {})
    local.work(other)
    wait_until(lambda: "other" in ran)
    assert len(ran) < 2_000


def test_keyed_messages_keep_their_order_behind_a_limit(local, urn):
    app, ran = local.app(concurrency=4), []
    app.register(urn, lambda data: ran.append(data["n"]), limits=[RateLimit("5/0.2s")])
    app.publish_many(urn, ({"n": n} for n in range(25)), key="k")
    local.work(app)
    wait_until(lambda: len(ran) == 25)
    assert ran == list(range(25))


def test_a_stopping_worker_frees_its_slots_and_its_waiting_jobs(site, urn):
    app, gate, limit = site.app(concurrency=2), site.gate(), ConcurrencyLimit(1)
    app.register(urn, lambda data: gate.wait(), limits=[limit])
    app.publish_many(urn, [{}] * 3)
    stop = site.work(app)
    wait_until(lambda: not app.stats().ready)
    app.stop()
    wait_until(lambda: app.stats().in_flight == 1)
    gate.set()
    stop()
    keys = [key for _, key in keys_of(app.routes[urn].limits, {})]
    assert app.features.state("a test").get(keys) == [None]


def test_a_dead_workers_slot_is_free_after_its_lease(local, urn):
    program = f"""
import os
from babelqueue import BabelQueue, ConcurrencyLimit
app = BabelQueue({local.url!r}, queue="doomed")
app.register({urn!r}, lambda data: os._exit(9), limits=[ConcurrencyLimit(1, lease=2)])
app.publish({urn!r}, {{}})
app.run()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 9
    app, ran = local.app(), []
    app.register(urn, ran.append, limits=[ConcurrencyLimit(1, lease=2)])
    app.publish(urn, {})
    local.work(app)
    wait_until(lambda: ran)


@pytest.mark.parametrize("kind", [RateLimit, ConcurrencyLimit])
def test_many_keys_share_round_trips_and_leave_nothing_behind(site, urn, kind, monkeypatch):
    app = site.app()
    limit = kind("5/s" if kind is RateLimit else 5, key=lambda data: data["key"])
    app.register(urn, lambda data: None, limits=[limit])
    payloads = [{"key": n} for n in range(2_000)]
    app.publish_many(urn, payloads)
    store, commits = app.features.state("a test"), []
    commit = store.commit
    monkeypatch.setattr(store, "commit", lambda *a, **k: commits.append(1) or commit(*a, **k))
    app.run(max_messages=2_000, timeout=None)
    assert 0 < len(commits) < 1_000
    keys = [key for data in payloads for _, key in keys_of(app.routes[urn].limits, data)]
    wait_until(lambda: not any(store.get(keys)))


@pytest.mark.parametrize("key", [None, lambda data: data["n"] % 3], ids=["whole", "by key"])
def test_large_jobs_are_limited_and_get_their_payloads(local, urn, key):
    app, text = local.app(concurrency=4), "é" * 5_000
    limits = [ConcurrencyLimit(1, key=key)]
    job = app.job(urn, track=True, limits=limits)(lambda data: [data["n"], data["text"] == text])
    handles = job.enqueue_many([{"n": n, "text": text} for n in range(60)])
    app.run(max_messages=60, timeout=None)
    assert [handle.result(30) for handle in handles] == [[n, True] for n in range(60)]


def test_a_key_function_that_raises_fails_that_job_alone(local, urn):
    app, ran = local.app(max_attempts=1), []
    app.register(urn, ran.append, limits=[RateLimit("1000/s", key=lambda data: data["key"])])
    app.publish_many(urn, ({} if n == 250 else {"key": 1} for n in range(300)))
    app.run(max_messages=300, timeout=None)
    assert (len(ran), app.stats().dead) == (299, 1)


def test_a_key_function_sees_decrypted_fields(local, urn):
    schema = {"properties": {"email": {"type": "string", "x-gdpr-sensitive": True}}}
    fields, ran = EncryptedFields({urn: schema}, AesGcmCipher(b"k" * 32)), []
    app = local.app(schemas=fields)
    app.register(urn, ran.append, limits=[RateLimit("1/h", key=lambda data: data["email"])])
    app.publish_many(urn, [fields.encrypted(urn, {"email": "a@example.com"}) for _ in range(200)])
    local.work(app)
    wait_until(lambda: app.stats().delayed == 199)
    assert ran == [{"email": "a@example.com"}]
    ((_, key),) = keys_of(app.routes[urn].limits, ran[0])
    (record,) = app.features.state("a test").get([key])
    assert "example" not in key.name and b"example" not in record.value


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: [RateLimit("ten a second")], '"10/s"'),
        (lambda: [RateLimit(10)], '"10/s"'),
        (lambda: [RateLimit("0/s")], "from 1 up"),
        (lambda: [RateLimit("1/0s")], "window"),
        (lambda: [ConcurrencyLimit(1, key="customer")], "function"),
        (lambda: ConcurrencyLimit(1), "a list"),
        (lambda: [ConcurrencyLimit(1, name="a"), ConcurrencyLimit(2, name="a")], "different"),
    ],
)
def test_a_bad_limit_is_refused_at_start_up(make, why):
    with BabelQueue("memory://") as app, pytest.raises(ConfigurationError, match=why):
        app.register("urn:a", lambda data: None, limits=make())


def test_limits_that_give_one_job_the_same_key_take_one_slot(local, urn):
    app, overlap = local.app(concurrency=4), Overlap(0.03)
    sides = [lambda data: data["key"], lambda data: data["to"]]
    limits = [ConcurrencyLimit(1, name=urn, key=side) for side in sides]
    app.register(urn, overlap, limits=limits)
    app.publish_many(urn, [{"key": 1, "to": 1}] + [{"key": 1, "to": n} for n in range(2, 12)])
    local.work(app)
    wait_until(lambda: len(overlap.done) == 11)
    assert overlap.most == {1: 1}
    assert len(keys_of(app.routes[urn].limits, {"key": 1, "to": 1})) == 1


def test_a_job_that_is_cancelled_while_it_waits_for_a_slot_never_runs(local, urn):
    app, ran, gate = local.app(concurrency=2), [], local.gate()
    limits = [ConcurrencyLimit(1)]
    job = app.job(urn, limits=limits, track=True)(lambda data: ran.append(data["n"]) or gate.wait())
    job.enqueue({"n": 0})
    local.work(app)
    wait_until(lambda: ran)
    cancelled, last = job.enqueue_many([{"n": 1}, {"n": 2}])
    wait_until(lambda: app.stats().in_flight == 3)
    assert cancelled.cancel()
    gate.set()
    assert last.result(30) and ran == [0, 2]
    assert cancelled.status().state == "cancelled"


def test_a_job_that_was_too_slow_to_start_does_not_use_up_its_rate_limit(site, urn, monkeypatch):
    app, claim = site.app(), Tracker.claim
    monkeypatch.setattr(Tracker, "claim", lambda *arguments: time.sleep(0.3) or claim(*arguments))
    job = app.job(urn, track=True, limits=[RateLimit("1/h")])(lambda data: 7)
    first, second = job.enqueue_many([{}, {}])
    site.work(app)
    assert first.result(30) == 7
    wait_until(lambda: app.stats().delayed == 1)
    assert second.status().state == "queued"
