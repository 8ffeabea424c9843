"""One address that leads to whichever server is the primary, as on hosted Redis."""

import threading

import pytest

from babelqueue import BabelQueue
from babelqueue.backends.redis import endpoint
from babelqueue.exceptions import PublishError
from babelqueue.idempotency import RedisStore
from tests.servers.base import LOOPBACK, free_port
from tests.servers.proxy import Proxy
from tests.servers.redis_node import Node
from tests.support import wait_until
from tests.transports.redis.tools import acks, bodies, drain, job, send


class Pair(Proxy):
    """A primary and its replica behind one address. A failover closes no connection."""

    def __init__(self, old, new):
        super().__init__(old.url)
        self.old, self.new = old, new

    def demote(self):
        wait_until(lambda: self.new.client.info()["master_link_status"] == "up")
        self.old.client.set("marker", 1)
        wait_until(lambda: self.new.client.get("marker"))
        self.new.client.replicaof("no", "one")
        self.old.client.replicaof(LOOPBACK, free_port())

    def redirect(self):
        self._server = (LOOPBACK, self.new.port)

    def fail_over(self):
        self.demote()
        self.redirect()


@pytest.fixture
def pair(tmp_path):
    with (
        Node(tmp_path / "old", "--repl-diskless-sync-delay", 0) as old,
        Node(tmp_path / "new", "--replicaof", LOOPBACK, old.port) as new,
        Pair(old, new) as pair,
    ):
        yield pair


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_each_command_goes_once_to_the_new_primary(
    connect, pair, laravel, queue, serves_stale_data
):
    pair.old.client.config_set("replica-serve-stale-data", serves_stale_data)
    transport = connect(pair.url, laravel_compat=laravel)
    holder, waiter = transport.open(queue), transport.open(queue)
    send(transport, queue, job(1))
    held = holder.reserve(1, 0)
    assert waiter.reserve(1, 0.05) == []
    with RedisStore(pair.url) as store:
        store.remember("before")
        pair.fail_over()
        store.remember("after")
        assert store.seen("before") and store.seen("after")
    assert holder.settle(acks(held)) == []
    assert waiter.reserve(1, 0.05) == []
    send(transport, queue, job(2))
    assert bodies(waiter.reserve(9, 5)) == [job(2)]


def test_a_publish_waits_for_the_address_to_follow(connect, pair, queue):
    transport = connect(pair.url)
    send(transport, queue, job(1))
    pair.demote()
    publisher = threading.Thread(target=send, args=(transport, queue, job(2)))
    publisher.start()
    wait_until(lambda: "errorstat_READONLY" in pair.old.client.info("errorstats"))
    pair.redirect()
    publisher.join()
    assert drain(transport.open(queue)) == [job(1), job(2)]


def test_a_worker_carries_on(pair, queue):
    handled = []
    with BabelQueue(pair.url, queue=queue, max_attempts=1, retry_backoff=0) as app:

        @app.handler("urn:x")
        def handle(data):
            handled.append(data["n"])
            if data["n"] == 1:
                pair.fail_over()
                app.publish("urn:x", {"n": 2})

        app.publish("urn:x", {"n": 1})
        assert app.run(max_messages=2, timeout=20) == 2
        assert (handled, app.stats().in_flight, app.stats().dead) == ([1, 2], 0, 0)


def test_an_address_that_stays_on_a_replica_is_named(connect, private, queue, monkeypatch):
    monkeypatch.setattr(endpoint, "FAILOVER_TIMEOUT", 0.05)
    private.client.replicaof(LOOPBACK, free_port())
    with pytest.raises(PublishError, match="point the URL at the primary"):
        send(connect(private.url), queue, job())
