"""Servers that refuse, forget and restart."""

from contextlib import suppress

import pytest

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import LeaseLostError, PublishError, TransportError
from babelqueue.redis_transport import RedisTransport
from babelqueue.transports.admin import Counts
from tests.transports.redis.tools import (
    acks,
    assert_crashes_are_counted,
    bodies,
    dead_letter,
    documented_user,
    drain,
    job,
    outgoing,
    retry,
    send,
)


@pytest.fixture
def transport(connect, private, laravel):
    return connect(private.url, laravel_compat=laravel)


@pytest.fixture
def limited(connect, private, laravel, prefix):
    """A transport whose user has only what the manual grants, on the queue `orders`."""
    private.client.execute_command(*documented_user().replace("~", f"~{prefix}").split())
    url = private.url.replace("//", "//babelqueue:PASSWORD@").replace("/0", "/3")
    return connect(url, laravel_compat=laravel)


def assert_dead_letter_waits(transport, queue, obstruct, remedy, repair):
    send(transport, queue, job(1), job(2))
    consumer = transport.open(queue)
    bad, good = consumer.reserve(2, 0)
    obstruct()
    [failure] = consumer.settle([dead_letter(bad, queue), *acks([good])])
    assert failure.settlement.delivery is bad
    assert type(failure.error) is TransportError
    assert f"'{queue}.dlq'" in str(failure.error) and remedy in str(failure.error)
    assert transport.admin.count(queue) == Counts(0, 0, 1)
    assert consumer.renew([bad]) == []
    repair()
    assert consumer.settle([failure.settlement]) == []
    assert drain(transport.open(f"{queue}.dlq")) == [b"record"]


def test_a_dead_letter_waits_for_a_key_of_the_wrong_type(transport, private, laravel, queue):
    key = f"queues:{queue}.dlq:notify" if laravel else f"{queue}.dlq"
    private.client.set(key, "text")
    assert_dead_letter_waits(
        transport, queue, lambda: None, "rename", lambda: private.client.delete(key)
    )


def test_a_dead_letter_waits_for_memory(transport, private, queue):
    def limit(size):
        return lambda: private.client.config_set("maxmemory", size)

    assert_dead_letter_waits(transport, queue, limit(1), "raise maxmemory", limit(0))


def test_a_dead_letter_waits_for_permission(limited, private, prefix):
    def grant(*rules):
        return lambda: private.client.execute_command("ACL", "SETUSER", "babelqueue", *rules)

    without_dlq = grant("resetkeys", f"~{prefix}orders", f"~{prefix}orders:*")
    assert_dead_letter_waits(limited, "orders", without_dlq, "grant", grant("allkeys"))


def test_a_full_server_can_be_drained(transport, private, queue):
    send(transport, queue, job(1), job(2))
    private.client.config_set("maxmemory", 1)
    with pytest.raises(PublishError, match="maxmemory"):
        send(transport, queue, job(3))
    assert drain(transport.open(queue)) == [job(1), job(2)]


@pytest.mark.parametrize("delay", [0, 5])
def test_a_full_server_takes_retries_and_releases(transport, private, clock, queue, delay):
    send(transport, queue, job(1), job(2))
    consumer = transport.open(queue)
    private.client.config_set("maxmemory", 1)
    failed, unstarted = consumer.reserve(2, 0)
    release = Settlement(Action.RELEASE, unstarted, delay=delay)
    assert consumer.settle([retry(failed, queue, job(1, 1), delay), release]) == []
    clock.now += delay
    assert sorted(drain(consumer)) == [job(1, 1), job(2)]


@pytest.mark.parametrize(
    "command",
    [
        "rpush",
        "lpush",
        "llen",
        "lrange",
        "ltrim",
        "lpos",
        "lset",
        "lrem",
        "zadd",
        "zrem",
        "zmscore",
        "hget",
        "hincrby",
        "hdel",
        "hlen",
        "expire",
    ],
)
def test_a_script_that_is_stopped_halfway_loses_nothing(
    connect, server, redis_url, laravel, clock, queue, command
):
    def recover(consumer):
        clock.now += 90
        return consumer.reserve(9, 0)

    def settle_each_way(consumer, held):
        endings = [
            retry(held[2], queue, held[2].body, delay=1),
            retry(held[1], queue, held[1].body),
            Settlement(Action.DEAD_LETTER, held[3], outgoing(f"{queue}.dlq", held[3].body)),
            Settlement(Action.RELEASE, held[0]),
        ]
        consumer.settle(endings)

    values = [b"a", b"b", b"c", b"d", b"e"]
    server.execute_command("ACL", "SETUSER", queue, "on", ">x", "allkeys", "+@all", f"-{command}")
    transport = connect(laravel_compat=laravel)
    sound = transport.open(queue)
    hampered = connect(redis_url.replace("//", f"//{queue}:x@"), laravel_compat=laravel).open(queue)
    send(transport, queue, *values)
    for _ in range(2):  # first reserving, then recovering too
        with suppress(TransportError):
            recover(hampered)
        held = recover(sound)
    settle_each_way(hampered, held)
    with suppress(TransportError):
        recover(hampered)
    clock.now += 90
    assert {*drain(sound), *drain(transport.open(f"{queue}.dlq"))} == {*values}
    server.acl_deluser(queue)


def test_a_refused_retry_keeps_the_original(transport, private, prefix, clock, queue):
    send(transport, queue, job(1), job(2))
    consumer = transport.open(queue)
    bad, good = consumer.reserve(2, 0)
    private.client.set(f"{prefix}{queue}:delayed", "text")
    [failure] = consumer.settle([retry(bad, queue, job(1, 1), delay=1), *acks([good])])
    assert f"'{queue}'" in str(failure.error) and "rename" in str(failure.error)
    assert consumer.renew([bad]) == []
    private.client.delete(f"{prefix}{queue}:delayed")
    assert consumer.settle([failure.settlement]) == []
    clock.now += 1
    assert drain(consumer) == [job(1, 1)]


def test_the_documented_permissions_cover_the_clock(limited, private):
    url = private.url.replace("//", "//babelqueue:PASSWORD@")
    with RedisTransport(url, laravel_compat=not limited.traits.headers) as transport:
        send(transport, "orders", job(), delay=60)
        assert transport.admin.count("orders") == Counts(0, 1, 0)


def test_the_documented_permissions_are_enough(limited, private, clock):
    consumer = limited.open("orders")
    assert consumer.reserve(1, 0.05) == []
    send(limited, "orders", *map(job, range(4)))
    send(limited, "orders", job(4), delay=1)
    consumer.reserve(4, 0)
    clock.now += 90
    first, second, third, fourth, fifth = held = consumer.reserve(5, 0)
    assert consumer.renew(held) == []
    endings = [
        *acks([second]),
        Settlement(Action.RELEASE, first),
        retry(third, "orders", job(9), delay=1),
        dead_letter(fourth, "orders"),
        *acks([fifth]),
    ]
    assert consumer.settle(endings) == []
    clock.now += 1
    assert limited.admin.move_due("orders") == 1
    assert limited.admin.count("orders") == Counts(2, 0, 0)
    assert len(drain(consumer)) == 2
    assert [entry for entry in private.client.acl_log() if "client" not in entry["object"]] == []


def test_the_documented_user_counts_crashes_and_leaves_nothing(limited, private, clock):
    assert_crashes_are_counted(limited, "orders", clock)
    assert private.client.info("keyspace") == {}


def test_a_full_server_counts_crashes(transport, private, queue):
    send(transport, queue, job())
    consumer = transport.open(queue)
    private.client.config_set("maxmemory", 1)
    [held] = consumer.reserve(1, 0)
    consumer.crash_counter.write(held, 2)
    assert consumer.crash_counter.read(held) == 2


def test_the_documented_permissions_cover_scans_and_purges(limited):
    send(limited, "orders.dlq", *map(job, range(1500)))
    with limited.admin.scan("orders.dlq") as scan:
        for batch in scan:
            scan.remove([delivery for delivery in batch if delivery.body == job(1499)])
    assert limited.admin.purge("orders.dlq") == 1499


def test_only_the_refused_part_of_a_batch_is_unconfirmed(transport, private, prefix):
    private.client.set(f"{prefix}bad", "text")
    with pytest.raises(PublishError, match="'bad'") as raised:
        transport.send([outgoing(name, job()) for name in ("bad", "good", "bad", "good")])
    assert raised.value.unconfirmed == [0, 2]
    assert transport.admin.count("good").ready == 2


def test_a_reservation_that_cannot_be_written_loses_nothing(
    transport, private, laravel, prefix, queue
):
    send(transport, queue, job())
    key = prefix + queue + (":notify" if laravel else ":processing")
    private.client.set(key, "text")
    with pytest.raises(TransportError, match=queue):
        transport.open(queue).reserve(1, 0)
    private.client.delete(key)
    assert transport.admin.count(queue) == Counts(1, 0, 0)


def test_flushed_scripts_are_loaded_again(transport, private, queue):
    consumer = transport.open(queue)
    for _ in range(2):
        send(transport, queue, job())
        assert drain(consumer) == [job()]
        private.client.script_flush()


def test_receipts_outlive_the_connection(transport, private, queue):
    send(transport, queue, job(1))
    consumer = transport.open(queue)
    held = consumer.reserve(1, 0)
    assert consumer.reserve(1, 0.05) == []
    private.client.save()
    private.stop()
    with pytest.raises(TransportError) as raised:
        consumer.reserve(1, 0)
    assert type(raised.value) is TransportError
    [failure] = consumer.settle(acks(held))
    assert not isinstance(failure.error, LeaseLostError)
    private.start()
    assert consumer.settle(acks(held)) == []
    assert consumer.reserve(1, 0.05) == []
    send(transport, queue, job(2))
    assert bodies(consumer.reserve(1, 5)) == [job(2)]


def test_a_write_whose_reply_is_late_is_not_repeated(connect, private, queue):
    transport = connect(f"{private.url}?socket_timeout=0.3")
    send(transport, queue, job(1))
    private.client.client_pause(30_000, all=False)
    connections = private.client.info()["total_connections_received"]
    with pytest.raises(PublishError, match="Timeout"):
        send(transport, queue, job(2))
    assert private.client.info()["total_connections_received"] == connections
    private.client.client_unpause()
