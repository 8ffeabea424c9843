"""What both layouts must do, on a pinned clock."""

import pytest

from babelqueue import BabelQueue
from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Action, Settlement
from babelqueue.transports.admin import Counts
from tests.transports.redis.tools import acks, bodies, dead_letter, drain, job, retry, send

DELICATE = (
    rb'{"job":"urn:x","data":{"a":[9007199254740993,0.1234567890123456789,10.0,[],{},"\udc80"]},'
    rb'"attempts":%d}'
)


def test_delicate_values_survive_a_crash(transport, laravel, clock, queue):
    send(transport, queue, DELICATE % 0)
    transport.open(queue).reserve(1, 0)
    clock.now += 90
    assert drain(transport.open(queue)) == [DELICATE % laravel]


@pytest.mark.parametrize("delay", [0, 5])
def test_a_foreign_job_is_released_byte_for_byte(transport, clock, queue, delay):
    native = rb'{"uuid":"1", "job":"Illuminate\\Queue\\CallQueuedHandler@call","attempts":0,"a":[]}'
    send(transport, queue, native)
    consumer = transport.open(queue)
    [delivery] = consumer.reserve(1, 0)
    assert consumer.settle([Settlement(Action.RELEASE, delivery, delay=delay)]) == []
    clock.now += delay
    assert drain(consumer) == [native]


@pytest.mark.parametrize("body", [b'{"job":"urn:x"} ', b"\xff", b""])
def test_identical_bodies_survive_delay_crash_and_retry(
    transport, server, prefix, clock, queue, body
):
    consumer = transport.open(queue)
    send(transport, queue, body, body, delay=1)
    send(transport, queue, body, delay=1)
    clock.now += 1
    assert bodies(consumer.reserve(2, 0) + consumer.reserve(2, 0)) == [body] * 3
    clock.now += 90
    held = consumer.reserve(5, 0)
    assert consumer.settle([retry(delivery, queue, body, delay=1) for delivery in held]) == []
    clock.now += 1
    assert drain(consumer) == [body] * 3
    assert server.keys(f"{prefix}{queue}*") == []


def test_a_large_release_goes_first_in_the_order_given(transport, queue):
    jobs = [job(n) for n in range(2500)]
    send(transport, queue, *jobs)
    consumer = transport.open(queue)
    held = consumer.reserve(1000, 0) + consumer.reserve(1000, 0)
    assert consumer.settle([Settlement(Action.RELEASE, delivery) for delivery in held]) == []
    assert drain(consumer) == jobs


def test_reserve_stops_at_the_byte_limit(transport, queue):
    send(transport, queue, job(), *[b"x" * (BATCH_BYTES // 2)] * 4)
    assert len(transport.open(queue).reserve(10, 0)) == 3


def test_renewal_moves_the_deadline(transport, clock, queue):
    send(transport, queue, job())
    consumer = transport.open(queue)
    held = consumer.reserve(1, 0)
    for _ in range(3):
        clock.now += 60
        assert consumer.renew(held) == []
        assert transport.open(queue).reserve(1, 0) == []
    assert consumer.settle(acks(held)) == []


@pytest.mark.parametrize("ending", ["ack", "retry", "dead letter"])
def test_lapses_outlast_a_release_but_not_an_ending(
    transport, server, prefix, clock, queue, ending
):
    send(transport, queue, job())
    consumer = transport.open(queue)
    for expected in range(3):
        clock.now += 90
        [delivery] = consumer.reserve(1, 0)
        assert delivery.lapses == expected
    assert server.ttl(f"{prefix}{queue}:lapses") > 0
    consumer.settle([Settlement(Action.RELEASE, delivery)])
    send(transport, queue, job(1))
    delivery, innocent = consumer.reserve(2, 0)
    assert (delivery.lapses, innocent.lapses) == (2, 0)
    endings = {
        "ack": acks([delivery])[0],
        "retry": retry(delivery, queue, job(0, 3)),
        "dead letter": dead_letter(delivery, queue),
    }
    assert consumer.settle([endings[ending]]) == []
    assert not server.exists(f"{prefix}{queue}:lapses")


def test_a_flood_of_due_messages_moves_once_in_bounded_batches(
    connect, private, laravel, clock, queue
):
    transport = connect(private.url, laravel_compat=laravel)
    jobs = [job(n) for n in range(100_000)]
    send(transport, queue, *jobs, delay=1)
    clock.now += 1
    private.client.config_resetstat()
    consumer = transport.open(queue)
    first = consumer.reserve(1, 0)
    moved = 100_000 - private.client.zcard(f"{'queues:' * laravel}{queue}:delayed")
    assert moved == 1000 * private.client.info("commandstats")["cmdstat_zrem"]["calls"] > 1000
    assert sorted(bodies(first) + drain(consumer)) == sorted(jobs)


def test_known_messages_run_behind_a_flood_of_released_ones(redis_url, laravel, queue):
    options = {"on_unknown_urn": "release", "unknown_urn_release_delay": 0.001}
    with BabelQueue(f"{redis_url}?laravel={laravel}", queue=queue, **options) as app:
        handled = []

        @app.handler("urn:known")
        def handle(data):
            handled.append(data["n"])
            if len(handled) == 2:
                app.stop()

        for number in range(2):
            app.publish_many("urn:unknown", [{"n": n} for n in range(75_000)])
            app.publish("urn:known", {"n": number})
        app.consume(max_messages=450_000)
        assert handled == [0, 1]
        assert app.transport.admin.purge(queue) == 150_000


def test_migration_batch_size_limits_each_reserve(connect, server, laravel, prefix, clock, queue):
    transport = connect(laravel_compat=laravel, migration_batch_size=2)
    send(transport, queue, *map(job, range(5)), delay=1)
    clock.now += 1
    assert len(transport.open(queue).reserve(10, 0)) == 2
    assert server.zcard(f"{prefix}{queue}:delayed") == 3


def test_due_messages_can_be_moved_without_a_consumer(transport, server, prefix, clock, queue):
    send(transport, queue, job(-1))
    transport.open(queue).reserve(1, 0)
    send(transport, queue, *map(job, range(2500)), delay=1)
    send(transport, queue, job(-2), delay=500)
    clock.now += 100
    assert transport.admin.move_due(queue) == 2500
    assert server.llen(prefix + queue) == 2500
    assert transport.admin.count(queue) == Counts(ready=2500, delayed=1, in_flight=1)
