"""The scripts treat messages of a few kilobytes and more in their own way."""

import json

import pytest

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import LeaseLostError
from tests.transports.redis.tools import acks, bodies, drain, job, scored, send


def large(number=0, attempts=0):
    text = b"x" * 5000
    return b'{"job":"urn:x","data":{"n":%d,"text":"%s"},"attempts":%d}' % (number, text, attempts)


UNUSUAL = [
    b'{"attempts":99,"job":"urn:x","data":{"text":"%s"}}' % (b"x" * 5000),
    b'{"data":{"text":"%s"},"attempts":99,"job":"urn:x"} ' % (b"x" * 5000),
    b"not JSON \xff" * 500,
]
MIXED = [large(1), job(1), large(1), large(2, attempts=9), job(1), job(2), *UNUSUAL, large(1)]


@pytest.mark.parametrize("order", [1, -1])
def test_each_acknowledgement_removes_its_own_reservation(transport, server, prefix, queue, order):
    send(transport, queue, *MIXED)
    consumer = transport.open(queue)
    held = consumer.reserve(100, 0)[::order]
    assert bodies(held) == MIXED[::order]
    for start in range(0, len(held), 3):
        assert consumer.settle(acks(held[start : start + 3])) == []
        left = bodies(held[start + 3 :])
        if prefix:
            assert server.zcard(f"{prefix}{queue}:reserved") == len(left)
        else:
            assert sorted(server.lrange(f"{queue}:processing", 0, -1)) == sorted(left)
    assert server.keys(f"{prefix}{queue}*") == []


def test_reservations_behind_many_others_are_removed_too(connect, server, queue):
    transport, others = connect(), [job(n) for n in range(100, 1000)]
    server.rpush(f"{queue}:processing", *others)
    send(transport, queue, *MIXED)
    assert drain(transport.open(queue)) == MIXED
    assert server.lrange(f"{queue}:processing", 0, -1) == others


def test_a_late_acknowledgement_leaves_the_next_holder_its_message(transport, queue, clock):
    send(transport, queue, large(1), large(1))
    first, second = transport.open(queue), transport.open(queue)
    late = first.reserve(2, 0)
    clock.now += 91
    held = second.reserve(2, 0)
    assert [each.lapses for each in held] == [1, 1]
    assert [type(each.error) for each in first.settle(acks(late))] == [LeaseLostError] * 2
    clock.now += 91
    assert [json.loads(body)["data"]["n"] for body in drain(first)] == [1, 1]


def test_reservations_with_different_deadlines_are_settled_together(transport, queue, clock):
    send(transport, queue, large(1), large(2), large(3))
    consumer, held = transport.open(queue), []
    for _ in range(3):
        held += consumer.reserve(1, 0)
        clock.now += 40
    assert [json.loads(each.body)["data"]["n"] for each in transport.open(queue).reserve(9, 0)] == [
        1
    ]
    failures = consumer.settle([Settlement(Action.RELEASE, each) for each in held])
    assert [each.settlement.delivery for each in failures] == held[:1]
    assert drain(consumer) == [large(2), large(3)]


@pytest.mark.parametrize("laravel", [True])
def test_laravels_reservation_counts_an_attempt(transport, server, queue):
    send(transport, queue, large(1, attempts=9), large(2, attempts=41), *UNUSUAL)
    transport.open(queue).reserve(9, 0)
    counted = [large(1, 10), large(2, 42), *(each.replace(b":99", b":100") for each in UNUSUAL)]
    assert {member for member, _ in scored(server, f"queues:{queue}:reserved")} == set(counted)
