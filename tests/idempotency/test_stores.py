import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue import BabelQueue
from babelqueue.core.context import Postpone
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, TransportError
from babelqueue.idempotency import IdempotencyStore, InMemoryStore, RedisStore, SqliteStore, wrap
from babelqueue.idempotency.store import Entry
from tests.servers.redis import RedisServer
from tests.support import wait_until

shared = pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"], indirect=True)

CRASH = """
import json, os, sys
from babelqueue import idempotency
store = getattr(idempotency, sys.argv[1])(**json.loads(sys.argv[2]), lease=0.3)
idempotency.wrap(store, lambda data: os._exit(9))({}, {"id": "a"})
"""


@pytest.mark.parametrize("key", ["a", "a:b", "'; --", "\udc80", "é\0"], ids=ascii)
def test_an_id_is_seen_from_remember_until_forget(store, key):
    assert isinstance(store, IdempotencyStore)
    assert not store.seen(key)
    store.remember(key)
    assert store.seen(key)
    assert not store.seen(key + "x")
    store.forget(key)
    assert not store.seen(key)


def test_an_id_expires_and_can_be_claimed_again(make_store):
    store = make_store(ttl=0.05)
    store.remember("a")
    wait_until(lambda: not store.seen("a"))
    assert store.claim("a", "one") is None


def test_one_of_many_claimants_wins(kind, make_store, store):
    barrier = threading.Barrier(8)

    def race(holder):
        own = store if kind == "memory" else make_store()
        barrier.wait()
        return [key for key in range(30) if own.claim(str(key), str(holder)) is None]

    with ThreadPoolExecutor(8) as pool:
        won = [key for keys in pool.map(race, range(8)) for key in keys]
    assert sorted(won) == list(range(30))


def test_a_claim_is_not_seen_and_yields_to_remember_but_not_to_forget(store):
    store.claim("a", "one")
    assert not store.seen("a")
    with pytest.raises(MessageNotFoundError):
        store.result("a")
    store.forget("a")
    assert store.claim("a", "two") == Entry("one")
    store.remember("a")
    assert store.seen("a")


def test_a_claimant_that_was_replaced_changes_nothing(store):
    store.claim("a", "new")
    store.release("a", "stale")
    store.finish("a", "stale", b"1")
    assert store.claim("a", "third") == Entry("new")
    store.finish("a", "new", b"2")
    store.release("a", "stale")
    store.finish("a", "stale", b"1")
    assert store.result("a") == 2


@shared
def test_a_late_renewal_neither_revives_a_claim_nor_shortens_a_record(make_store):
    store = make_store(lease=0.01)
    store.remember("done")
    store._renew("done", "stale")
    store._renew("released", "stale")
    assert store.claim("released", "new") is None
    wait_until(lambda: store.claim("released", "newer") is None)
    assert store.seen("done")


@shared
def test_a_slow_handler_keeps_its_claim(make_store):
    rival = wrap(make_store(), lambda data: pytest.fail("it ran twice"))

    def slow(data, meta):
        time.sleep(2.5)  # Only time can outlast a lease.
        with pytest.raises(Postpone):
            rival(data, meta)

    wrap(make_store(lease=2), slow)({}, {"id": "a"})


@shared
def test_the_claim_of_a_dead_process_lapses(store, store_options):
    command = [sys.executable, "-c", CRASH, type(store).__name__, json.dumps(store_options)]
    assert subprocess.run(command).returncode == 9
    wait_until(lambda: store.claim("a", "heir") is None)


def test_memory_evicts_the_oldest_id_and_never_a_claim():
    store = InMemoryStore(max_size=2)
    store.claim("running", "one")
    for key in "abc":
        store.remember(key)
    assert [store.seen(key) for key in "abc"] == [False, True, True]
    assert store.claim("running", "two") == Entry("one")


def test_sqlite_prunes_as_it_goes_and_when_the_queue_is_maintained(tmp_path):
    url = f"sqlite:///{tmp_path / 'queue.db'}"
    with BabelQueue(url) as app, SqliteStore(url, lease=1e-6) as store:
        for key in "abc":
            store.claim(key, "crashed")
        assert app.storage.maintain().removed_claims
        store.claim("d", "crashed")

        def is_pruned_by_a_write():
            store.remember("kept")
            return not app.storage.maintain(dry_run=True).removed_claims

        wait_until(is_pruned_by_a_write)
        assert store.seen("kept")


def test_redis_takes_the_url_of_a_queue(redis_url, queue):
    with RedisStore(f"{redis_url}?laravel=1&prefix=app:&retry_after=5") as store:
        store.remember(queue)
        assert store.seen(queue)


def test_a_redis_failure_is_typed_and_hides_the_password(tmp_path):
    with RedisServer(tmp_path) as server:
        store = RedisStore(server.url.replace("://", "://nobody:hunter2@"))
        with store, pytest.raises(TransportError) as raised:
            store.seen("a")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("ttl", [0, -1, "1", None])
def test_a_wrong_ttl_is_refused(make_store, ttl):
    with pytest.raises(ConfigurationError, match="ttl"):
        make_store(ttl=ttl)


def test_importing_does_not_import_redis():
    check = "import sys, babelqueue.idempotency, babelqueue.retries; exit('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_sqlite_syncs_a_finished_record_though_not_a_claim(tmp_path):
    with SqliteStore(f"sqlite:///{tmp_path / 'queue.db'}") as store:
        statements = []
        store._state._database.run(lambda db: db.set_trace_callback(statements.append))
        store.claim("a", "me")
        store.finish("a", "me", b"null")
    steps = [each for each in statements if each.startswith(("PRAGMA synchronous =", "COMMIT"))]
    assert steps == ["PRAGMA synchronous = NORMAL", "COMMIT", "PRAGMA synchronous = FULL", "COMMIT"]
