"""The relay, on a store with only the four methods and on each table."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest
import redis

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError
from babelqueue.outbox import InMemoryOutboxStore, Outbox, OutboxRelay, OutboxRelayResult
from babelqueue.testing import record
from tests.outbox.tools import URN, Database, number_of, relay_of, running, write
from tests.support import FRAGILE_DATA, wait_until


class FourMethods:
    def __init__(self):
        inner = InMemoryOutboxStore()
        self.save, self.fetch_unpublished = inner.save, inner.fetch_unpublished
        self.mark_published, self.mark_failed = inner.mark_published, inner.mark_failed


@pytest.fixture(params=["own", "sqlite", "postgres"])
def store(request, server_url, queue):
    if request.param == "own":
        yield FourMethods()
        return
    is_postgres = request.param == "postgres"
    database = Database(server_url("postgres") if is_postgres else ":memory:", queue)
    with closing(database.connect()) as connection:
        if is_postgres:
            connection.autocommit = True
        else:
            connection.isolation_level = None
        store = database.store(connection)
        store.create_table()
        yield store


def test_rows_go_in_order_in_batches_and_are_removed(store, broker):
    write(store, range(250))
    relay = OutboxRelay(broker, store)
    assert relay.flush() == OutboxRelayResult(100, 0)
    assert relay.drain() == OutboxRelayResult(150, 0)
    assert (broker.numbers, broker.calls) == (list(range(250)), 3)
    assert store.fetch_unpublished(1) == []


@pytest.mark.parametrize(
    ("padding", "options", "calls"), [(0, {}, 2), (11_000, {}, 10), (0, {"batch_size": 100}, 10)]
)
def test_batches_grow_only_for_a_backlog_of_small_rows(broker, padding, options, calls):
    store = InMemoryOutboxStore()
    for _ in range(1_000):
        Outbox(store).write(EnvelopeCodec.make(URN, {"padding": "x" * padding}))
    assert OutboxRelay(broker, store, **options).drain().published == 1_000
    assert broker.calls == calls


def test_the_stored_bytes_reach_redis_unchanged(store, redis_url, queue):
    body = f'{{"job":"urn:é:\'%s?", "data":{FRAGILE_DATA.decode()},"extra":[]}}'
    store.save(body, queue)
    with BabelQueue(redis_url) as app:
        assert OutboxRelay(app.transport, store).drain().published == 1
        assert app.transport.pop(queue).body == body


def test_rows_that_can_never_be_sent_are_kept_and_block_nothing(store, broker, caplog):
    broker.traits = msgspec.structs.replace(broker.traits, max_message_bytes=1000)
    bad = [store.save("{}", " ") for _ in range(60)] + write(store, ["secret" * 200] * 60)
    write(store, range(30))
    assert relay_of(broker, store, batch_size=10).drain().published == 30
    assert broker.numbers == list(range(30))
    assert [row.id for row in store.fetch_unpublished(200)] == bad
    assert "MessageTooLargeError" in caplog.text
    assert "secret" not in caplog.text + repr(store.fetch_unpublished(200))


def test_a_queue_that_the_broker_rejects_does_not_block_others(store, broker):
    broker.rejects = lambda message: message.queue == "missing"
    write(store, range(100, 200), "missing")
    write(store, range(20))
    with running(relay_of(broker, store, batch_size=10, backoff_step=0.001)):
        wait_until(lambda: len(broker.numbers) == 20)
    assert sorted(broker.numbers) == list(range(20))
    assert len(store.fetch_unpublished(200)) == 100


@pytest.mark.parametrize("bad", [{0}, {4}, {0, 1, 9}])
def test_a_row_that_spoils_its_batch_is_singled_out(store, broker, bad):
    broker.rejects = lambda message: number_of(message) in bad
    write(store, range(10))
    relay = relay_of(broker, store)
    for _ in range(20):
        relay.flush()
    assert sorted(broker.numbers) == sorted({*range(10)} - bad)


def test_only_the_unconfirmed_rows_of_a_batch_are_kept(store, redis_url, queue):
    with redis.Redis.from_url(redis_url) as client, BabelQueue(redis_url) as app:
        client.set(f"{queue}-taken", "not a list")
        write(store, [0], queue)
        bad = write(store, [1], f"{queue}-taken")
        write(store, [2], queue)
        assert relay_of(app.transport, store).flush() == OutboxRelayResult(2, 1)
        assert client.llen(queue) == 2
    assert [(row.id, row.attempts) for row in store.fetch_unpublished(9)] == [(bad[0], 1)]


def test_a_long_outage_condemns_nothing_and_each_pass_backs_off(store, broker):
    write(store, range(5))
    broker.rejects, waits = lambda message: True, []
    relay = OutboxRelay(broker, store, backoff_step=1e-7, backoff_cap=2e-6, sleeper=waits.append)
    for _ in range(50):
        assert relay.drain() == OutboxRelayResult(0, 5)
    assert (len(waits), waits[0], waits[-1]) == (50, 1e-7, 2e-6)
    broker.rejects = lambda message: False
    assert relay.drain() == OutboxRelayResult(5, 0)


def test_drain_gives_up_early_in_an_outage(store, broker):
    write(store, range(200))
    broker.rejects = lambda message: True
    relay_of(broker, store, batch_size=2).drain()
    assert broker.calls <= 6


@pytest.mark.parametrize("queue_name", ["orders", " "])
def test_run_rests_when_only_a_failing_row_is_left(store, broker, monkeypatch, queue_name):
    broker.rejects = lambda message: True
    store.save("{}", queue_name)
    relay, rests = relay_of(broker, store), []

    def sleep(duration):
        rests.append(duration)
        relay.stop()

    monkeypatch.setattr("time.sleep", sleep)
    relay.run(poll_interval=60)
    assert rests
    assert store.fetch_unpublished(1)[0].attempts == 1


def test_a_store_that_fails_after_the_send_causes_no_duplicate(store, broker):
    write(store, range(3))
    mark_published = store.mark_published

    def fail_once(ids):
        store.mark_published = mark_published
        raise OSError("the database is restarting")

    store.mark_published = fail_once
    relay = relay_of(broker, store)
    with pytest.raises(OSError, match="restarting"):
        relay.flush()
    relay.flush()
    assert (broker.numbers, store.fetch_unpublished(1)) == ([0, 1, 2], [])


def test_relays_take_turns_at_one_store_object(store, broker):
    write(store, range(500))
    relays = [relay_of(broker, store, batch_size=10) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(OutboxRelay.drain, relays))
    assert broker.numbers == list(range(500))


def test_the_memory_store_tells_of_failures(broker):
    store = InMemoryOutboxStore()
    assert Outbox(store).write({"job": URN, "data": {}}) == "ob-1"
    broker.rejects = lambda message: message.queue == "default"
    assert relay_of(broker, store).flush().attempted == 1
    assert (store.pending_count(), store.attempts_of("ob-1")) == (1, 1)
    assert store.last_error_of("ob-1") == r"PublishError: no\x00 room"


@pytest.mark.parametrize(
    ("envelope", "error"),
    [
        ({"order_id": 7}, ConfigurationError),
        ("{}", ConfigurationError),
        (EnvelopeCodec.make(URN, {}, queue="a\nb"), ConfigurationError),
        (EnvelopeCodec.make(URN, {"total": float("nan")}), InvalidPayloadError),
    ],
)
def test_a_bad_envelope_is_refused_before_it_is_saved(envelope, error):
    store = InMemoryOutboxStore()
    with pytest.raises(error):
        Outbox(store).write(envelope)
    assert store.pending_count() == 0


@pytest.mark.parametrize(
    "wrong", [{"transport": "memory://"}, {"store": []}, {"batch_size": 0}, {"backoff_cap": -1}]
)
def test_a_wrong_argument_is_refused(broker, wrong):
    with pytest.raises(ConfigurationError, match=next(iter(wrong))):
        OutboxRelay(**{"transport": broker, "store": InMemoryOutboxStore()} | wrong)


def test_importing_the_outbox_imports_no_driver():
    check = "assert not {'sqlite3', 'psycopg', 'django'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, babelqueue.outbox; {check}"], check=True)


@pytest.mark.parametrize("given", [lambda app: app, lambda app: app.transport])
def test_rows_go_to_the_apps_queue_and_its_subscribers(store, given):
    with BabelQueue("memory://", queue="orders", subscribers={"orders": ["mail", "bill"]}) as app:
        Outbox(store).write(unnamed := EnvelopeCodec.make(URN, {}))
        Outbox(store).write(EnvelopeCodec.make(URN, {}, queue="default"))
        with record(app) as sent:
            assert OutboxRelay(given(app), store).drain().published == 2
        assert [(each.queue, each.meta["queue"], each.meta.get("subscriber")) for each in sent] == [
            ("orders.mail", "orders.mail", "mail"),
            ("orders.bill", "orders.bill", "bill"),
            ("default", "default", None),
        ]
        assert {sent[0].id, sent[1].id} == {unnamed["meta"]["id"]}
        assert [app.stats(queue).ready for queue in ("orders", "orders.mail")] == [0, 1]


def test_a_subscribers_copy_keeps_the_payloads_bytes(store):
    store.save(f'{{"job":"urn:x","data":{FRAGILE_DATA.decode()},"meta":{{"id":"a"}}}}', "orders")
    with BabelQueue("memory://", subscribers={"orders": ["mail"]}) as app:
        OutboxRelay(app, store).drain()
        assert FRAGILE_DATA.decode() in app.transport.pop("orders.mail").body


def test_a_subscriber_that_fails_causes_no_duplicates_for_the_others(store, redis_url, queue):
    app = BabelQueue(redis_url, subscribers={queue: ["good", "bad"]})
    with redis.Redis.from_url(redis_url) as client, app:
        client.set(f"{queue}.bad", "not a list")
        write(store, [0], queue)
        relay = relay_of(app, store)
        assert [relay.flush().failed, relay.flush().failed] == [1, 1]
        client.delete(f"{queue}.bad")
        assert relay.flush().published == 1
        assert [client.llen(f"{queue}.{name}") for name in ("good", "bad")] == [1, 1]
