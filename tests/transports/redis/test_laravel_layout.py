import json
import math

import pytest

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import LeaseLostError
from tests.transports.redis.tools import (
    NOW,
    acks,
    dead_letter,
    drain,
    job,
    retry,
    scored,
    send,
)


@pytest.fixture
def laravel():
    return True


@pytest.fixture
def key(queue):
    return f"queues:{queue}"


def test_a_reservation_takes_a_token_and_counts_an_attempt(transport, server, queue, key):
    send(transport, queue, job(1), job(2))
    assert server.lrange(f"{key}:notify", 0, -1) == [b"1", b"1"]
    [delivery] = transport.open(queue).reserve(1, 0)
    assert delivery.body == job(1)
    assert server.lrange(key, 0, -1) == [job(2)]
    assert server.llen(f"{key}:notify") == 1
    assert scored(server, f"{key}:reserved") == [(job(1, attempts=1), NOW + 90)]


def test_delays_and_retries_wait_whole_seconds_without_a_token(transport, server, queue, key):
    send(transport, queue, job(1))
    send(transport, queue, job(2), delay=1.2)
    consumer = transport.open(queue)
    [delivery] = consumer.reserve(1, 0)
    assert consumer.settle([retry(delivery, queue, job(1, 1))]) == []
    assert scored(server, f"{key}:delayed") == [(job(1, 1), NOW), (job(2), NOW + 2)]
    assert set(server.keys(f"{key}*")) <= {
        f"{key}:delayed{end}".encode() for end in ("", ":notify")
    }


def test_due_jobs_move_before_lapsed_ones_with_a_token_each(transport, server, queue, key):
    server.rpush(key, job(0))
    server.rpush(f"{key}:notify", 1)
    server.zadd(f"{key}:reserved", {job(2): NOW - 5, job(3): NOW + 1})
    server.zadd(f"{key}:delayed", {job(1): NOW, job(4): NOW + 1})
    transport.open(queue).reserve(1, 0)
    assert server.lrange(key, 0, -1) == [job(1), job(2)]
    assert server.llen(f"{key}:notify") == 2


def test_no_retry_after_recovers_nothing(connect, server, queue, key):
    server.rpush(key, job(1))
    server.zadd(f"{key}:reserved", {job(2): 0})
    assert len(connect(laravel_compat=True, retry_after=None).open(queue).reserve(5, 0)) == 1
    assert scored(server, f"{key}:reserved") == [(job(2), 0), (job(1, 1), math.inf)]


def test_a_dead_letter_has_a_token(transport, server, queue, key):
    send(transport, queue, job())
    consumer = transport.open(queue)
    assert consumer.settle([dead_letter(consumer.reserve(1, 0)[0], queue)]) == []
    assert server.lrange(f"{key}.dlq", 0, -1) == [b"record"]
    assert server.llen(f"{key}.dlq:notify") == 1


def test_the_url_sets_layout_prefix_and_lease(connect, redis_url, server, queue):
    transport = connect(f"{redis_url}?laravel=1&prefix=shop-database-queues:&retry_after=7")
    send(transport, queue, job())
    transport.open(queue).reserve(1, 0)
    assert scored(server, f"shop-database-queues:{queue}:reserved") == [(job(0, 1), NOW + 7)]


def test_identical_reservations_are_the_same_json(transport, server, queue, key):
    send(transport, queue, *[job()] * 3)
    transport.open(queue).reserve(3, 0)
    members = server.zrange(f"{key}:reserved", 0, -1)
    assert [json.loads(member) for member in members] == [json.loads(job(0, 1))] * 3


@pytest.mark.parametrize("body", [b"not json", b'{"job":"urn:x"}', job(0, 2**63 - 1)])
def test_a_stalled_worker_cannot_touch_the_same_member_reserved_again(
    transport, server, clock, queue, key, body
):
    send(transport, queue, body)
    stalled, other = transport.open(queue), transport.open(queue)
    old = stalled.reserve(1, 0)
    clock.now += 90
    new = other.reserve(1, 0)
    assert stalled.renew(old) == old
    [failure] = stalled.settle(acks(old))
    assert isinstance(failure.error, LeaseLostError)
    assert scored(server, f"{key}:reserved") == [(body, NOW + 180)]
    assert other.settle(acks(new)) == []


def test_a_used_receipt_cannot_touch_a_reservation_of_the_same_second(transport, queue):
    send(transport, queue, job())
    consumer = transport.open(queue)
    release = [Settlement(Action.RELEASE, consumer.reserve(1, 0)[0])]
    assert consumer.settle(release) == []
    again = consumer.reserve(1, 0)
    assert len(consumer.settle(release)) == 1
    assert consumer.settle(acks(again)) == []
    assert drain(consumer) == []
