"""Queues on a real cluster of three nodes."""

import threading
from unittest.mock import ANY

import pytest

from babelqueue import BabelQueue
from babelqueue.backends.redis import routing
from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import ConfigurationError, LeaseLostError, PublishError
from babelqueue.redrive import redrive
from babelqueue.testing.contract import TransportContract
from babelqueue.testing.contract.rig import envelope
from babelqueue.transports.admin import Counts
from babelqueue.transports.registry import reinjector_for, transport_for
from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis_cluster import RedisCluster
from tests.servers.redis_node import make_tls
from tests.support import wait_until
from tests.transports.redis.tools import (
    Load,
    acks,
    assert_crashes_are_counted,
    assert_each_is_woken,
    assert_store_works,
    dead_letter,
    documented_user,
    drain,
    idle_consumers,
    job,
    outgoing,
    send,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def transport(connect, cluster, laravel):
    return connect(cluster.url, laravel_compat=laravel)


@pytest.fixture
def queue(cluster, queue):
    """A queue whose dead letters are on another node."""
    while cluster.owner(queue) is cluster.owner(f"{queue}.dlq"):
        queue += "x"
    return queue


@pytest.fixture
def limited(connect, cluster, laravel, prefix, queue):
    """A transport whose user has only what the manual grants."""
    rule = documented_user().replace("~orders.dlq", f"~{prefix}{{{queue}.dlq}}")
    rule = rule.replace("~orders", f"~{prefix}{{{queue}}}") + " +cluster|slots +asking"
    for node in cluster.nodes:
        node.client.execute_command(*rule.split())
    yield connect(cluster.url.replace("//", "//babelqueue:PASSWORD@"), laravel_compat=laravel)
    for node in cluster.nodes:
        node.client.acl_deluser("babelqueue")


class TestContract(TransportContract):
    @pytest.fixture
    def transport(self, cluster, lease):
        return transport_for(f"{cluster.url}?retry_after={lease}")


@pytest.mark.parametrize(
    ("name", "key"), [("%s", "{%s}"), ("a{%s}b", "a{%s}b"), ("%s{}", "{%s{}}")]
)
def test_a_name_gets_braces_unless_it_has_a_hash_tag(transport, cluster, prefix, queue, name, key):
    send(transport, name % queue, job())
    key = prefix + key % queue
    assert cluster.owner(key).client.lrange(key, 0, -1) == [job()]
    assert drain(transport.open(name % queue)) == [job()]


def test_a_name_that_cannot_be_tagged_is_refused(transport):
    with pytest.raises(ConfigurationError, match="cannot start with"):
        transport.check(outgoing("}orders", job()))


def test_queues_are_found_on_every_node(transport, queue):
    for name in (queue, f"{queue}.dlq"):
        send(transport, name, envelope())
    assert {queue, f"{queue}.dlq"} <= set(transport.browser.queues().names)


def test_one_batch_reaches_queues_on_every_node(transport, cluster, queue):
    names = [f"{queue}-{number}" for number in range(60)]
    assert len({cluster.owner(name) for name in names}) == 3
    transport.send([outgoing(name, job()) for name in names])
    assert [transport.admin.purge(name) for name in names] == [1] * 60


def test_only_held_messages_are_copied_to_another_slot(transport, queue, clock):
    send(transport, queue, *map(job, range(3)))
    consumer, other = transport.open(queue), f"{queue}.dlq"
    held = consumer.reserve(3, 0)
    assert consumer.settle(acks(held[:1])) == []
    copies = [outgoing(other, d.body, delay=10 * n) for n, d in enumerate(held, 1)]
    moves = [Settlement(Action.DEAD_LETTER, *pair) for pair in zip(held, copies, strict=True)]
    [failure] = consumer.settle(moves)
    assert failure.settlement is moves[0] and isinstance(failure.error, LeaseLostError)
    assert transport.admin.count(queue) == Counts(0, 0, 0)
    assert transport.admin.count(other) == Counts(0, 2, 0)
    clock.now += 20
    assert drain(transport.open(other)) == [job(1)]


@pytest.mark.parametrize(
    ("name", "command"), [("%s.dlq", "rpush"), ("%s", "zrem")], ids=["copy", "removal"]
)
def test_a_dead_letter_that_fails_halfway_is_neither_lost_nor_doubled(
    limited, cluster, queue, name, command
):
    send(limited, queue, job())
    consumer = limited.open(queue)
    [held] = consumer.reserve(1, 0)
    node = cluster.owner(name % queue)
    node.client.execute_command("ACL", "SETUSER", "babelqueue", f"-{command}")
    [failure] = consumer.settle([dead_letter(held, queue)])
    assert limited.admin.count(queue) == Counts(0, 0, 1)
    node.client.execute_command("ACL", "SETUSER", "babelqueue", f"+{command}")
    assert consumer.settle([failure.settlement]) == []
    assert limited.admin.count(queue) == Counts(0, 0, 0)
    assert drain(limited.open(f"{queue}.dlq")) == [b"record"]


def test_the_documented_user_counts_crashes_and_leaves_nothing(limited, cluster, queue, clock):
    assert_crashes_are_counted(limited, queue, clock)
    assert cluster.owner(queue).client.keys(f"*{queue}*") == []


def test_idle_queues_are_woken_on_every_node_and_after_their_slots_move(transport, cluster, queue):
    with idle_consumers(transport, queue) as consumers:
        names = list(consumers)
        for name in names[0], names[-1], names[-2]:
            with cluster.migrating(name):
                pass
        assert_each_is_woken(transport, consumers)


def test_a_worker_dead_letters_and_a_redrive_returns_across_nodes(cluster, laravel, queue):
    app = BabelQueue(f"{cluster.url}?laravel={laravel}", queue=queue, max_attempts=1)

    @app.handler("urn:test:fails")
    def fail(data):
        raise ValueError

    with app:
        app.publish("urn:test:fails", {"n": 1})
        app.consume(max_messages=1)
        assert redrive(app.transport, f"{queue}.dlq").redriven == 1
        assert app.transport.admin.count(queue) == Counts(1, 0, 0, oldest_age=ANY)
        assert app.transport.admin.count(f"{queue}.dlq") == Counts(0, 0, 0)


def test_the_reinjector_serves_queues_on_different_nodes(connect, cluster, queue):
    names, transport = [queue, f"{queue}.dlq"], connect(cluster.url)
    transport.send([outgoing(name, job(), delay=1) for name in names])
    reinjector = reinjector_for(cluster.url, names)
    thread = threading.Thread(target=reinjector.run)
    thread.start()
    try:
        wait_until(lambda: all(cluster.owner(n).client.llen(f"{{{n}}}") for n in names))
    finally:
        reinjector.stop()
        thread.join()
        reinjector.close()


def test_slots_migrate_under_load_with_no_loss_duplicate_or_error(limited, cluster, queue):
    with Load(limited, queue) as load:
        for name in [queue, f"{queue}.dlq"] * 3:
            load.wait_for_progress()
            with cluster.migrating(name):
                pass
        load.wait_for_progress()
    assert load.errors == []
    assert sorted(load.remains()) == sorted(load.confirmed)


@pytest.mark.parametrize("laravel", [False])
def test_a_publish_follows_ask_to_the_importing_node(limited, cluster, queue):
    with cluster.migrating(queue) as target:
        target.client.script_flush()
        send(limited, queue, job(1))
        send(limited, queue, job(2), delay=5)
    assert limited.admin.count(queue) == Counts(1, 1, 0)


@pytest.mark.parametrize("laravel", [True])
def test_a_stuck_migration_is_reported_and_writes_nothing(transport, cluster, queue, monkeypatch):
    monkeypatch.setattr(routing, "FAILOVER_TIMEOUT", 0.2)
    with cluster.migrating(queue), pytest.raises(PublishError, match="finished moving"):
        send(transport, queue, job())
    assert transport.admin.count(queue) == Counts(0, 0, 0)


def test_a_write_whose_reply_is_late_is_not_repeated(connect, cluster, queue):
    transport, node = connect(f"{cluster.url}?socket_timeout=1"), cluster.owner(queue).client
    send(transport, queue, job(1))
    node.client_pause(30_000, all=False)
    try:
        connections = node.info()["total_connections_received"]
        with pytest.raises(PublishError, match="Timeout"):
            send(transport, queue, job(2))
        assert node.info()["total_connections_received"] == connections
    finally:
        node.client_unpause()


def test_the_idempotency_store_takes_the_same_url(cluster, queue):
    assert_store_works(cluster.url, queue)


def test_a_server_that_is_no_cluster_is_reported(connect, redis_url, queue):
    with pytest.raises(PublishError, match=r"cluster support disabled; .* use redis://"):
        send(connect(redis_url.replace("redis:", "redis+cluster:")), queue, job())


def test_tls_works_with_a_private_ca_and_not_without(connect, tmp_path):
    ca, _ = tls = make_tls(tmp_path)
    with RedisCluster(tmp_path, tls) as secure:
        with pytest.raises(PublishError, match="CERTIFICATE_VERIFY_FAILED"):
            send(connect(secure.url), "orders", job())
        transport = connect(f"{secure.url}?ssl_ca_certs={ca}")
        send(transport, "orders", job())
        assert drain(transport.open("orders")) == [job()]


def test_the_risks_are_those_of_every_primary(connect, cluster):
    admin, last = connect(cluster.url.replace("redis", "valkey")).admin, cluster.nodes[-1].client
    [disk] = admin.risks()
    last.config_set("maxmemory-policy", "allkeys-lru")
    try:
        [eviction] = set(admin.risks()) - {disk}
    finally:
        last.config_set("maxmemory-policy", "noeviction")
    assert "nothing on disk" in disk and "allkeys-lru" in eviction


def test_a_listed_node_that_is_down_is_passed_over(connect, cluster, queue):
    transport = connect(cluster.url.replace("//", f"//{LOOPBACK}:{free_port()},"))
    send(transport, queue, job())
    assert drain(transport.open(queue)) == [job()]
