import subprocess
import sys
import threading
from collections import Counter

import pytest
import redis

from babelqueue import BabelQueue
from babelqueue.backends.redis.connections import DirectConnection
from babelqueue.exceptions import TransportError
from babelqueue.idempotency import SqliteStore, batching, wrap
from babelqueue.state import thread
from babelqueue.worker.prefetch import Pace
from tests.support import wait_until

URN, COUNT = "urn:x", 120


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def kind(request):
    return request.param


on_one_store = pytest.mark.parametrize("kind", ["redis"])


@pytest.fixture(autouse=True)
def batches_however_slow_the_machine(monkeypatch):
    monkeypatch.setattr(batching, "QUICK", 600)
    monkeypatch.setattr(batching, "START_WITHIN", 600)
    monkeypatch.setattr(thread, "PATIENCE", 600)
    monkeypatch.setattr(Pace, "ahead", lambda self, most=0: 60)


@pytest.fixture
def store(make_store):
    return make_store(lease=600)


@pytest.fixture
def app():
    with BabelQueue("memory://", retry_backoff=0) as app:
        yield app


@pytest.fixture
def batched(store, monkeypatch):
    """The keys that were claimed as part of a batch."""
    keys, claim_all = [], store.claim_all

    def noting(claims):
        claim_all(claims)
        keys.extend(claim.key for claim in claims if claim.written and len(claims) > 1)

    monkeypatch.setattr(store, "claim_all", noting)
    return keys


def fill(app, numbers=range(COUNT)):
    return app.publish_many(URN, [{"n": n} for n in numbers])


def consume_all(app, **options):
    def is_drained():
        app.consume(burst=True, timeout=0.05, **options)
        stats = app.stats("default")
        return not (stats.ready or stats.delayed or stats.in_flight)

    wait_until(is_drained)


def assert_no_claims(store, keys):
    assert [key for key in keys if (entry := store._get(key)) and entry.holder] == []


@pytest.mark.parametrize("is_async", [False, True])
def test_each_message_is_recorded_before_it_is_acknowledged(app, store, batched, is_async):
    runs, acknowledged = [], {}
    settle = app.transport.open("default").__class__.settle

    def checking(consumer, batch):
        for each in batch:
            if each.action.name == "ACK":
                acknowledged[each.summary().id] = store.seen(each.summary().id)
        return settle(consumer, batch)

    async def on_loop(data):
        runs.append(data["n"])

    ids = fill(app)
    app.register(URN, wrap(store, on_loop if is_async else lambda data: runs.append(data["n"])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app.transport.open("default").__class__, "settle", checking)
        consume_all(app, concurrency=4)
    assert sorted(runs) == list(range(COUNT))
    assert acknowledged == dict.fromkeys(ids, True)
    assert batched


def test_a_record_leaves_before_the_next_message_starts(app, store, batched, monkeypatch):
    """With a state thread that writes nothing, as if the worker were killed before its turn."""
    end_all, ran = store.end_all, []

    def only_for_handlers(claims):
        if threading.current_thread().name != "babelqueue-state":
            end_all(claims)

    def handler(data, meta):
        wait_until(lambda: all(map(store.seen, ran[-1:])))
        ran.append(meta["id"])

    monkeypatch.setattr(store, "end_all", only_for_handlers)
    ids = fill(app)
    app.register(URN, wrap(store, handler), max_attempts=1)
    consume_all(app)
    assert sorted(ran) == sorted(ids)
    assert batched


@on_one_store
def test_records_are_written_again_if_their_connection_breaks(app, store, batched, monkeypatch):
    def loses_it(connection, command):
        connection.close()
        raise redis.ConnectionError

    monkeypatch.setattr(DirectConnection, "send_behind", loses_it)
    ids = fill(app)
    app.register(URN, wrap(store, lambda data: None))
    consume_all(app)
    assert all(map(store.seen, ids))
    assert batched


@pytest.mark.parametrize("concurrency", [1, 4])
def test_duplicates_in_one_batch_run_once_and_keep_the_result(app, store, batched, concurrency):
    runs = []
    fill(app, [*range(30), *(n for n in range(30, 70) for _ in "ab"), *range(70)])
    once = wrap(
        store,
        lambda data: runs.append(data["n"]) or data,
        key=lambda data: data["n"],
        keep_result=True,
    )
    app.register(URN, once)
    consume_all(app, concurrency=concurrency)
    assert sorted(runs) == list(range(70))
    assert [store.result(str(n)) for n in range(70)] == [{"n": n} for n in range(70)]
    assert batched


def test_a_failure_frees_its_claim_for_the_retry(app, store, batched):
    runs = Counter()

    def fails_once(data):
        runs[data["n"]] += 1
        assert data["n"] % 3 or runs[data["n"]] > 1

    fill(app)
    app.register(URN, wrap(store, fails_once))
    consume_all(app)
    assert runs == {n: 1 if n % 3 else 2 for n in range(COUNT)}
    assert batched


def test_a_worker_that_stops_frees_what_it_claimed_ahead(app, store, batched):
    ran = []

    def stops(data, meta):
        ran.append(meta["id"])
        if set(batched) - set(ran):
            app.stop()
            wait_until(lambda: app.stats("default").in_flight == 1)

    ids = fill(app)
    app.register(URN, wrap(store, stops))
    app.consume(max_messages=COUNT)
    assert set(batched) - set(ran)
    assert [key for key in ids if store.seen(key)] == sorted(ran, key=ids.index)
    assert_no_claims(store, ids)


@on_one_store
def test_a_slow_message_keeps_its_claim_and_frees_those_behind_it(app, store, batched, monkeypatch):
    monkeypatch.setattr(batching, "START_WITHIN", 1)
    ran, checked = [], []

    def waits(data, meta):
        ran.append(meta["id"])
        if not checked and meta["id"] in batched and (behind := set(batched) - set(ran)):
            wait_until(lambda: not any(map(store._get, behind)))
            wait_until(lambda: all(map(store.seen, ran[:-1])))
            checked.append(store._get(meta["id"]).holder)

    ids = fill(app)
    app.register(URN, wrap(store, waits))
    consume_all(app)
    assert checked[0]
    assert sorted(ran) == sorted(ids)


def test_a_claim_that_was_renewed_is_still_replaced_by_its_record(app, store, batched):
    def renews(data, meta):
        store._renew(meta["id"], store._get(meta["id"]).holder)

    ids = fill(app, range(40))
    app.register(URN, wrap(store, renews))
    consume_all(app)
    assert all(map(store.seen, ids))
    assert batched


@on_one_store
def test_a_message_that_another_worker_has_claimed_waits(app, store, batched):
    ran, ids = [], fill(app)
    store.claim(ids[90], "rival")
    app.register(URN, wrap(store, lambda data: ran.append(data["n"])))
    wait_until(lambda: (app.consume(burst=True, timeout=0.05), len(ran))[1] >= COUNT - 1)
    assert 90 not in ran
    store.release(ids[90], "rival")
    consume_all(app)
    assert sorted(ran) == list(range(COUNT))
    assert batched


@on_one_store
def test_a_key_function_that_changes_the_payload_or_raises_does_no_harm(app, store, batched):
    seen = []
    app.publish_many(URN, [{"n": n} if n == 50 else {"n": n, "key": n} for n in range(COUNT)])
    app.register(URN, wrap(store, seen.append, key=lambda data: data.pop("key")), max_attempts=1)
    consume_all(app)
    assert sorted(data["n"] for data in seen) == [n for n in range(COUNT) if n != 50]
    assert batched


@on_one_store
def test_messages_are_acknowledged_when_their_records_cannot_be_written(
    app, store, batched, monkeypatch, caplog
):
    def fails(claims):
        raise TransportError("the store is down")

    ran = []
    monkeypatch.setattr(store, "end_all", fails)
    fill(app, range(40))
    app.register(URN, wrap(store, lambda data: ran.append(data["n"])))
    app.consume(max_messages=40)
    stats = app.stats("default")
    assert (stats.ready + stats.delayed, stats.in_flight) == (40 - len(ran), 0)
    assert "was not recorded" in caplog.text


CRASHES = """
import os, sys
from babelqueue import BabelQueue
from babelqueue.idempotency import SqliteStore, batching, wrap
from babelqueue.worker.prefetch import Pace

batching.QUICK, Pace.ahead = 600, lambda self, most=0: 60
def handle(data, meta):
    if data["n"] == 70:
        os._exit(3)
    print(meta["id"], flush=True)
app = BabelQueue(sys.argv[1])
app.register("urn:x", wrap(SqliteStore(sys.argv[1], lease=1), handle))
app.consume()
"""


def test_a_crash_leaves_exactly_what_ran_recorded_and_its_claims_expire(tmp_path):
    url = f"sqlite:///{tmp_path}/queue.db"
    with BabelQueue(url) as app, SqliteStore(url) as store:
        ids = fill(app)
        crashed = subprocess.run([sys.executable, "-c", CRASHES, url], capture_output=True)
        assert crashed.returncode == 3
        assert set(filter(store.seen, ids)) == set(crashed.stdout.decode().split())
        wait_until(lambda: not any(store._get(key) for key in ids if not store.seen(key)))
