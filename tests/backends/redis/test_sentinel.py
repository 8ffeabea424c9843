"""Queues on a real primary that real Sentinels replace."""

import re
from contextlib import suppress

import pytest
import redis

from babelqueue.backends.redis import sentinel
from babelqueue.exceptions import PublishError
from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis_node import make_tls
from tests.servers.redis_sentinel import SENTINEL_PASSWORD, SERVICE, RedisSentinel
from tests.support import wait_until
from tests.transports.redis.tools import (
    Load,
    assert_each_is_woken,
    assert_store_works,
    drain,
    idle_consumers,
    job,
    send,
)


@pytest.fixture
def group(tmp_path):
    with RedisSentinel(tmp_path) as running:
        yield running


def numbers(jobs):
    """Laravel's layout counts a recovery in the body."""
    return {int(re.search(rb'"n":(\d+)', body)[1]) for body in jobs}


def is_primary(node):
    # A promotion closes the connections of the node's clients.
    with suppress(redis.ConnectionError):
        return node.client.info("replication")["role"] == "master"


def fail_over(group):
    """By the last Sentinel of the URL, so that the first knows nothing of it."""
    leader = group.sentinels[-1].client
    leader.sentinel_failover(SERVICE)
    wait_until(
        lambda: (
            leader.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", SERVICE)[1]
            == group.replica.port
        )
    )


def test_publishes_leave_a_replaced_primary_that_would_still_take_them(
    connect, group, laravel, clock, queue
):
    group.wait_until_able_to_fail_over()
    with Load(connect(group.url, laravel_compat=laravel), queue) as load:
        load.wait_for_progress()
        before = list(load.confirmed)
        fail_over(group)
        load.wait_for_progress()
        promoted_at = len(load.confirmed)
        load.wait_for_progress()
    assert is_primary(group.primary)
    clock.now += 1000
    assert numbers(before + load.confirmed[promoted_at:]) <= numbers(load.remains())
    assert not [error for error in load.errors if isinstance(error, PublishError)]


def test_work_goes_on_after_the_primary_is_killed(connect, tmp_path, clock, queue):
    with RedisSentinel(tmp_path, down_after=1) as group:
        group.wait_until_able_to_fail_over()
        with Load(connect(group.url), queue) as load:
            load.wait_for_progress()
            replicated = list(load.confirmed)
            written = group.primary.client.info()["master_repl_offset"]
            wait_until(lambda: group.replica.client.info()["master_repl_offset"] >= written)
            group.primary.process.kill()
            wait_until(lambda: is_primary(group.replica), timeout=45)
            promoted_at = len(load.confirmed)
            load.wait_for_progress()
        clock.now += 1000
        assert numbers(replicated + load.confirmed[promoted_at:]) <= numbers(load.remains())


def test_readonly_sends_a_write_once_to_the_new_primary(connect, group, queue, monkeypatch):
    monkeypatch.setattr(sentinel, "_TRUSTED_FOR", 1000)
    group.wait_until_able_to_fail_over()
    transports = connect(group.url), connect(group.url, laravel_compat=True)
    for transport in transports:
        assert transport.admin.count(queue).ready == 0
    fail_over(group)
    group.primary.client.replicaof(LOOPBACK, group.replica.port)
    for transport in transports:
        send(transport, queue, job())
        assert drain(transport.open(queue)) == [job()]
    assert "errorstat_READONLY" in group.primary.client.info("errorstats")


def test_idle_queues_are_woken_on_the_new_primary(connect, group, queue):
    group.wait_until_able_to_fail_over()
    transport = connect(group.url)
    with idle_consumers(transport, queue) as consumers:
        fail_over(group)
        assert_each_is_woken(transport, consumers)


def test_a_minority_of_sentinels_is_not_believed(connect, group, queue):
    group.sentinels[0].stop()
    send(connect(group.url), queue, job())
    group.sentinels[1].stop()
    with pytest.raises(PublishError, match="1 of 3 Sentinels"):
        send(connect(group.url), queue, job())
    assert group.primary.client.info("keyspace")["db2"]["keys"] == 1


def test_the_idempotency_store_takes_the_same_url(group, queue):
    assert_store_works(group.url, queue)


def test_a_wrong_name_or_password_is_reported(connect, group, queue):
    with pytest.raises(PublishError, match="name that the Sentinels monitor"):
        send(connect(group.url.replace(f"/{SERVICE}/", "/other/")), queue, job())
    with pytest.raises(PublishError, match="credentials") as raised:
        send(connect(f"{group.url}-wrong"), queue, job())
    assert SENTINEL_PASSWORD not in str(raised.value)


def test_tls_works_with_a_private_ca_and_not_without(connect, tmp_path, queue):
    ca, _ = tls = make_tls(tmp_path)
    with RedisSentinel(tmp_path, tls=tls) as group:
        with pytest.raises(PublishError, match="CERTIFICATE_VERIFY_FAILED"):
            send(connect(group.url), queue, job())
        transport = connect(f"{group.url}&ssl_ca_certs={ca}")
        send(transport, queue, job())
        assert drain(transport.open(queue)) == [job()]


def test_the_risks_are_the_primarys(connect, group):
    group.primary.client.config_set("save", "60 1")
    group.primary.client.config_set("maxmemory-policy", "allkeys-lfu")
    [risk] = connect(group.url).admin.risks()
    assert "allkeys-lfu" in risk


def test_a_sentinel_that_is_down_is_not_tried_again_within_a_call(connect, monkeypatch, queue):
    attempts = []

    def refuse(connection):
        attempts.append(connection.port)
        raise redis.ConnectionError("refused")

    monkeypatch.setattr(redis.Connection, "_connect", refuse)
    with pytest.raises(PublishError, match="0 of 1 Sentinels"):
        send(connect(f"redis+sentinel://{LOOPBACK}:{free_port()}/{SERVICE}"), queue, job())
    assert len(attempts) == 1
