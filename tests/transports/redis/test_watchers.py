"""What wakes an idle consumer, and what waiting costs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import TransportError
from babelqueue.redis_transport import RedisTransport
from babelqueue.transports.redis import watchers
from tests.support import wait_until
from tests.transports.redis.tools import (
    assert_idle_queues_are_woken,
    bodies,
    documented_user,
    job,
    requests,
    retry,
    send,
)


@pytest.fixture(params=["blocking", "polled"])
def either_watcher(request, monkeypatch):
    if request.param == "polled":
        monkeypatch.setattr(watchers, "MAX_BLOCKING_QUEUES", 0)


@pytest.fixture
def idle(transport, queue):
    """A consumer that has found its queue empty, and is watching it."""
    with closing(transport.open(queue)) as consumer:
        assert consumer.reserve(1, 0.05) == []
        yield consumer


@contextmanager
def consuming(app, queues):
    with app, ThreadPoolExecutor() as pool:
        running = pool.submit(app.consume, queues)
        try:
            yield
        finally:
            app.stop()
        running.result()


def test_a_worker_with_one_queue_makes_one_request_a_second(private, laravel):
    app, server = BabelQueue(f"{private.url}?laravel={laravel}"), private.client
    app.handler("urn:x")(lambda data: None)
    with consuming(app, ["orders"]):
        wait_until(lambda: server.info()["blocked_clients"] == 2)
        wait_until(lambda: server.keys("babelqueue:state:*"))  # The first heartbeat has ended.
        started, before = time.monotonic(), requests(server)
        wait_until(lambda: requests(server) >= before + 4)
        # Up to three of them may belong to the first poll, which also loads its script.
        assert requests(server) - before <= 3 + time.monotonic() - started


def test_a_thousand_idle_queues_share_connections_and_polls(private, laravel):
    app, server = BabelQueue(f"{private.url}?laravel={laravel}"), private.client
    handled, queues = threading.Event(), [f"orders-{number}" for number in range(1000)]
    app.handler("urn:x")(lambda data: handled.set())
    with consuming(app, queues):
        wait_until(
            lambda: server.info("commandstats").get("cmdstat_hlen", {}).get("calls", 0) >= 1000
        )
        started, before = time.monotonic(), requests(server)
        app.publish("urn:x", {}, queue=queues[-1])
        wait_until(handled.is_set)
        wait_until(lambda: requests(server) >= before + 40)
        assert requests(server) - before <= 100 + 30 * (time.monotonic() - started)
        assert server.info()["connected_clients"] <= 2 * 16 + 16 + 4


def test_the_documented_user_can_watch_many_queues(private, laravel, prefix):
    private.client.execute_command(*documented_user().replace("~", f"~{prefix}").split())
    url = private.url.replace("//", "//babelqueue:PASSWORD@")
    with RedisTransport(url, laravel_compat=laravel) as transport:
        assert_idle_queues_are_woken(transport, "orders:")
    assert [entry for entry in private.client.acl_log() if "client" not in entry["object"]] == []


@pytest.mark.parametrize("written_by", ["publish", "delayed publish", "retry"])
def test_our_writes_wake_a_blocked_consumer_without_a_poll(
    transport, clock, queue, monkeypatch, written_by
):
    monkeypatch.setattr(watchers._BlockingWatcher, "_poll", lambda _: time.sleep(0.001))
    send(transport, queue, job(0))
    with closing(transport.open(queue)) as other, closing(transport.open(queue)) as consumer:
        [held] = other.reserve(1, 0)
        assert consumer.reserve(1, 0.05) == []
        if written_by == "retry":
            assert other.settle([retry(held, queue, job(1), delay=1)]) == []
        else:
            send(transport, queue, job(1), delay=int(written_by != "publish"))
        clock.now += 1
        assert bodies(consumer.reserve(1, 10)) == [job(1)]


def test_a_delay_that_nobody_announced_is_found(
    either_watcher, idle, server, laravel, prefix, clock, queue
):
    member = job() if laravel else b"0" * 32 + b":" + job()
    server.zadd(f"{prefix}{queue}:delayed", {member: clock.now})
    assert bodies(idle.reserve(1, 10)) == [job()]


def test_an_expired_lease_is_found(either_watcher, transport, clock, queue):
    send(transport, queue, b"abandoned")
    transport.open(queue).reserve(1, 0)
    with closing(transport.open(queue)) as consumer:
        assert consumer.reserve(1, 0.05) == []
        clock.now += 90
        assert bodies(consumer.reserve(1, 10)) == [b"abandoned"]


def test_a_short_wait_misses_nothing(either_watcher, idle, transport, queue):
    send(transport, queue, job())
    assert bodies(idle.reserve(1, 0.001)) == [job()]


def test_one_broken_queue_stops_no_other(transport, server, prefix, queue, monkeypatch):
    monkeypatch.setattr(watchers, "MAX_BLOCKING_QUEUES", 0)
    with closing(transport.open(f"{queue}-x")) as broken, closing(transport.open(queue)) as sound:
        assert broken.reserve(1, 0.01) == sound.reserve(1, 0.01) == []
        server.set(f"{prefix}{queue}-x", "text")
        with pytest.raises(TransportError, match="rename"):
            broken.reserve(1, 10)
        send(transport, queue, job())
        assert bodies(sound.reserve(1, 10)) == [job()]


def test_watching_reports_an_outage_and_resumes(either_watcher, connect, private, queue):
    transport = connect(private.url)
    with closing(transport.open(queue)) as consumer:
        assert consumer.reserve(1, 0.05) == []
        private.stop()
        with pytest.raises(TransportError, match="check that Redis is up"):
            consumer.reserve(1, 10)
        private.start()
        assert consumer.reserve(1, 0.05) == []
        send(transport, queue, job())
        assert bodies(consumer.reserve(1, 10)) == [job()]


def test_a_server_with_no_room_to_block_is_reported(connect, private, queue):
    consumer = connect(private.url).open(queue)
    assert consumer.reserve(1, 0) == []
    private.client.config_set("maxclients", 2)
    with pytest.raises(TransportError):
        consumer.reserve(1, 10)


def test_closing_ends_the_polling_and_every_connection(connect, private):
    transport = connect(private.url)
    assert_idle_queues_are_woken(transport, "orders")
    transport.close()
    wait_until(lambda: private.client.info()["connected_clients"] == 1)
