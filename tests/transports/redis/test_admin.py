"""What operators learn about a queue and its server."""

import threading
import time
from contextlib import closing
from unittest.mock import ANY

import pytest

from babelqueue.transports.admin import Counts
from babelqueue.transports.registry import reinjector_for
from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis import RedisServer
from tests.support import wait_until
from tests.transports.redis.tools import job, send


def test_another_sdks_reservations_are_in_flight(connect, server, queue):
    transport = connect()
    send(transport, queue, job(1), job(2), job(3))
    server.lmove(queue, f"{queue}:processing", "LEFT", "LEFT")
    transport.open(queue).reserve(1, 0)
    assert transport.admin.count(queue) == Counts(ready=1, delayed=0, in_flight=2)


def test_a_delay_that_nothing_ends_becomes_overdue(transport, clock, queue):
    send(transport, queue, job(1), delay=5)
    send(transport, queue, job(2), delay=3600)
    clock.now += 6
    assert transport.admin.count(queue) == Counts(1, 1, 0, oldest_age=ANY, overdue=0)
    clock.now += 10
    assert transport.admin.count(queue) == Counts(1, 1, 0, oldest_age=ANY, overdue=1)
    transport.admin.move_due(queue)
    assert transport.admin.count(queue) == Counts(1, 1, 0, overdue=0)


def test_nothing_is_overdue_while_a_worker_is_only_busy(transport, clock, queue):
    send(transport, queue, job(1))
    transport.open(queue).reserve(1, 0)
    send(transport, queue, job(2), delay=5)
    clock.now += 60
    assert transport.admin.count(queue).overdue == 0
    clock.now += 60
    assert transport.admin.count(queue).overdue == 1


def test_the_reinjector_returns_lapsed_leases_and_no_others(
    transport, redis_url, server, laravel, prefix, clock, queue
):
    send(transport, queue, job(1), job(2))
    consumer = transport.open(queue)
    clock.now = time.time()
    consumer.reserve(1, 0)
    clock.now -= 1000
    consumer.reserve(1, 0)
    with closing(reinjector_for(f"{redis_url}?laravel={laravel}", [queue])) as reinjector:
        thread = threading.Thread(target=reinjector.run)
        thread.start()
        try:
            returned = wait_until(lambda: server.lrange(prefix + queue, 0, -1))
        finally:
            reinjector.stop()
            thread.join()
    assert returned == [job(2, attempts=laravel)]
    assert transport.admin.count(queue) == Counts(1, 0, 1)
    assert [delivery.lapses for delivery in consumer.reserve(9, 0)] == [1]


@pytest.fixture
def risks(connect, private):
    def ask(*forbidden, query=""):
        rules = ["reset", "on", ">x", "allkeys", "+@all", *(f"-{name}" for name in forbidden)]
        private.client.execute_command("ACL", "SETUSER", "ada", *rules)
        return connect(private.url.replace("//", "//ada:x@") + query).admin.risks()

    return ask


@pytest.mark.parametrize("query", ["?protocol=2", "?protocol=3"])
def test_a_server_that_keeps_nothing_or_evicts_is_named(risks, private, query):
    private.client.config_set("maxmemory-policy", "allkeys-lru")
    disk, eviction = risks(query=query)
    assert "nothing on disk" in disk and "appendonly yes" in disk
    assert "allkeys-lru" in eviction and "noeviction" in eviction
    assert risks("info", query=query) == [disk, eviction]


@pytest.mark.parametrize(("name", "value"), [("appendonly", "yes"), ("save", "60 1")])
def test_a_sound_server_has_no_risks(risks, private, name, value):
    private.client.config_set(name, value)
    private.client.config_set("maxmemory-policy", "volatile-lru")
    assert risks() == risks("info") == []


def test_a_user_learns_what_it_may_ask(risks, private):
    private.client.config_set("maxmemory-policy", "allkeys-random")
    disk, eviction = risks("config")
    assert "no append-only file" in disk and "allkeys-random" in eviction
    assert risks("config", "info") == []
    private.client.config_set("appendonly", "yes")
    assert risks("config") == [eviction]


def test_a_server_without_the_commands_says_nothing(connect, tmp_path):
    hidden = "--rename-command", "CONFIG", "", "--rename-command", "INFO", ""
    with RedisServer(tmp_path, *hidden) as server:
        assert connect(server.url).admin.risks() == []


@pytest.mark.parametrize("form", ["redis://{}", "redis+cluster://{}", "redis+sentinel://{}/main"])
def test_a_server_that_is_down_says_nothing(connect, form):
    assert connect(form.format(f"{LOOPBACK}:{free_port()}")).admin.risks() == []
