"""The code that scans or splices bytes, on generated input. Add seeds for a longer search."""

import random
from collections import Counter

import pytest

from babelqueue.core.features import MAX_MESSAGE_BYTES
from babelqueue.core.messages import Action, Settlement
from babelqueue.transports.admin import Counts
from tests.transports.redis import fuzzing
from tests.transports.redis.tools import acks, bodies, drain, outgoing, send

LIKE_OUR_MARKS = [b"", b"\0settled", b"\0removed by a scan", b"0" * 32 + b":x", b"\r \t\r", b"1"]


@pytest.fixture(params=[1])
def chance(request):
    return random.Random(request.param)


@pytest.fixture
def after_a_crash(connect, clock, queue):
    """What Laravel's layout delivers once the first holder of each body has vanished."""
    transport = connect(laravel_compat=True)
    consumer = transport.open(queue)

    def recover(body):
        send(transport, queue, body)
        assert bodies(consumer.reserve(1, 0)) == [body]
        clock.now += 90
        [delivery] = consumer.reserve(1, 0)
        assert consumer.settle(acks([delivery])) == []
        return delivery.body

    return recover


def test_only_the_last_top_level_integer_count_changes(after_a_crash, chance):
    changed = 0
    for _ in range(1000):
        body = fuzzing.random_object(chance).encode()
        expected = fuzzing.with_another_attempt(body)
        assert after_a_crash(body) == expected
        changed += expected != body
    assert changed > 100


def test_a_damaged_job_keeps_all_but_its_count_and_stays_poison(after_a_crash, chance):
    for _ in range(1000):
        body = fuzzing.damaged(chance, fuzzing.random_object(chance).encode())
        recovered = after_a_crash(body)
        if fuzzing.parsed(body) is not None:
            assert recovered == fuzzing.with_another_attempt(body)
        else:
            assert fuzzing.parsed(recovered) is None, body
            assert recovered.translate(None, b"-0123456789") == body.translate(None, b"-0123456789")


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"\xff", b'[{"attempts":0}]', b'{oops,"attempts":0}', b'{"attempts":0}x'),
        *(b"[" * 5000, b'{"attempts":09}', b'{"attempts":-01}', b'{"attempts":-1%020d}' % 0),
    ],
    ids=range(9),
)
def test_what_has_no_count_comes_back_as_it_is(after_a_crash, body):
    assert after_a_crash(body) == body


@pytest.mark.parametrize(
    ("filler", "ending", "counted"),
    [
        (b"[],", b',"attempts":0}', b',"attempts":1}'),
        (b'"\\\\",', b', "attempts": 99\n}\n', b', "attempts": 100\n}\n'),
        (b"{},", b',"attempts":0,"more":1}', b',"attempts":0,"more":1}'),
    ],
    ids=["brackets", "backslashes", "count not last"],
)
def test_a_huge_job_is_counted_without_being_parsed(
    connect, private, queue, filler, ending, counted
):
    start = b'{"data":[' + filler * (MAX_MESSAGE_BYTES // len(filler) - 20) + b"0]"
    transport = connect(f"{private.url}?socket_timeout=30", laravel_compat=True)
    send(transport, queue, start + ending)
    transport.open(queue).reserve(1, 0)
    [member] = private.client.zrange(f"queues:{queue}:reserved", 0, -1)
    assert member.removeprefix(start)[:99] == counted
    assert private.client.info("memory")["used_memory_lua"] < 6 * MAX_MESSAGE_BYTES


def test_any_sequence_of_steps_keeps_each_body(transport, server, prefix, clock, queue, chance):
    # None has a count, which would change. There are few, so that many are identical.
    objects = [fuzzing.random_object(chance, names=['"a"']).encode() for _ in range(4)]
    kinds = LIKE_OUR_MARKS + objects + [each[:-2] + b"\0\xff" for each in objects]
    consumer, held, expected = transport.open(queue), [], Counter()
    for _ in range(600):
        step = chance.choice(["send", "send", "reserve", "reserve", "settle", "crash", "scan"])
        if step == "send":
            values = chance.choices(kinds, k=chance.randint(1, 8))
            send(transport, queue, *values, delay=chance.choice([0, 0, 5]))
            expected.update(values)
        elif step == "reserve":
            held += consumer.reserve(chance.randint(1, 12), 0)
        elif step == "settle":
            chance.shuffle(held)
            batch, held = [random_settlement(chance, each, queue) for each in held[3:]], held[:3]
            assert consumer.settle(batch) == []
            expected.subtract(each.delivery.body for each in batch if each.action is Action.ACK)
        elif step == "crash":
            clock.now, held = clock.now + 90, []
        else:
            with transport.admin.scan(queue) as scan:
                for found in scan:
                    unwanted = [each for each in found if chance.random() < 0.3]
                    scan.remove(unwanted)
                    expected.subtract(bodies(unwanted))
    clock.now += 90
    assert Counter(drain(consumer)) == expected
    assert transport.admin.count(queue) == Counts(0, 0, 0)
    assert server.keys(f"{prefix}{queue}*") == []


def random_settlement(chance, delivery, queue):
    action, delay = chance.choice([Action.ACK, Action.RETRY, Action.RELEASE]), chance.choice([0, 5])
    copy = outgoing(queue, delivery.body, delay=delay) if action is Action.RETRY else None
    return Settlement(action, delivery, copy, delay)


def test_a_frame_keeps_any_text(connect, queue, chance):
    def text():
        pieces = ['"__bq_frame":1', *'"\\/{}\0\n\x7f\u2028\uffffé😀', "\\u0041", "\\udc80"]
        return "".join(chance.choices(pieces, k=chance.randrange(8)))

    sent = [(text().encode(), {text(): text(), "a": text()}) for _ in range(1000)]
    transport = connect()
    transport.send([outgoing(queue, body, headers=headers) for body, headers in sent])
    assert [(d.body, d.headers) for d in transport.open(queue).reserve(1000, 0)] == sent


def test_a_damaged_frame_is_read_as_json_says_or_left_whole(connect, queue, chance):
    def frame():
        headers = fuzzing.random_object(chance, ['"a"', '"body"'], ['"é"', r'"\""', "1", "null"])
        members = ['"__bq_frame":1', f'"headers":{headers}', r'"body": "{\"a\":\u00e9}"']
        return f"{{{','.join(chance.sample(members, 3))}}}".encode()

    whole = [frame() for _ in range(200)]
    values = whole + [fuzzing.damaged(chance, frame()) for _ in range(800)]
    transport = connect()
    send(transport, queue, *values)
    found = [(d.body, d.headers) for d in transport.open(queue).reserve(1000, 0)]
    assert found == [fuzzing.unframed(value) for value in values]
