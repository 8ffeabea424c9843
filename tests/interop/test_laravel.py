"""Shares a queue with the real Illuminate\\Queue\\RedisQueue."""

import json
import subprocess
import time
from pathlib import Path

import pytest
import redis

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.redis_transport import RedisTransport
from tests.transports.redis.tools import bodies, drain, job, send

DRIVER = Path(__file__).with_name("laravel.php")
APP_PREFIX = "shop-database-"
URN = "urn:shop:orders:created"


@pytest.fixture
def laravel(php, redis_url, queue):
    def run(action, **more):
        request = {"url": redis_url, "prefix": APP_PREFIX, "queue": queue, "action": action, **more}
        done = subprocess.run([php, DRIVER, json.dumps(request)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def url(redis_url):
    return f"{redis_url}?laravel=1&prefix={APP_PREFIX}queues:"


@pytest.fixture
def transport(url):
    with RedisTransport(url) as transport:
        yield transport


@pytest.fixture
def later(url):
    """A transport for which every present lease has lapsed."""
    with RedisTransport(url, clock=lambda: time.time() + 100) as transport:
        yield transport


@pytest.fixture
def keys(redis_url, queue):
    with redis.Redis.from_url(redis_url) as client:
        # Without the state store's, in which each worker keeps its counts.
        yield lambda: [it for it in client.keys(f"*{queue}*") if b"babelqueue:state:" not in it]


def test_laravel_consumes_what_we_publish(laravel, url, queue, keys):
    with BabelQueue(url, queue=queue) as app:
        now = app.publish(URN, {"order_id": 7})
        delayed = app.publish(URN, {"order_id": 8}, delay=60)
    assert [json.loads(body)["meta"]["id"] for body in laravel("finish")] == [now]
    [body] = laravel("finish", seconds_ahead=61)
    assert json.loads(body)["meta"]["id"] == delayed
    assert keys() == []


def test_we_consume_what_laravel_publishes(laravel, url, queue, keys):
    laravel("push_raw", body=EnvelopeCodec.encode(EnvelopeCodec.make(URN, {"name": "Zoë"})))
    handled = []
    with BabelQueue(url, queue=queue) as app:
        app.register(URN, lambda data, meta: handled.append(data))
        app.consume(max_messages=1, timeout=10)
    assert handled == [{"name": "Zoë"}]
    assert keys() == []


def test_laravel_recovers_our_abandoned_reservation(laravel, transport, queue, keys):
    send(transport, queue, job(9007199254740993))
    transport.open(queue).reserve(1, 0)
    assert laravel("finish") == []
    assert laravel("finish", seconds_ahead=100) == [job(9007199254740993, attempts=1).decode()]
    assert keys() == []


@pytest.mark.parametrize("action", ["abandon", "release"])
def test_we_recover_what_laravel_abandons_or_releases(
    laravel, transport, later, queue, keys, action
):
    send(transport, queue, job(7))
    laravel(action)
    assert drain(transport.open(queue)) == []
    [body] = drain(later.open(queue))
    assert json.loads(body) == json.loads(job(7, attempts=1))
    assert keys() == []


def test_laravel_recovers_each_of_our_identical_reservations(laravel, transport, queue, keys):
    send(transport, queue, *[job()] * 3)
    assert bodies(transport.open(queue).reserve(3, 0)) == [job()] * 3
    recovered = laravel("finish", seconds_ahead=100)
    assert [json.loads(body) for body in recovered] == [json.loads(job(attempts=1))] * 3
    assert keys() == []


def test_a_native_job_that_we_release_reaches_laravel_byte_for_byte(laravel, url, redis_url, queue):
    laravel("push_native")
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        original = client.lrange(f"{APP_PREFIX}queues:{queue}", 0, -1)
    with BabelQueue(url, queue=queue, on_unknown_urn="release") as app:
        app.register("urn:unused", lambda data: None)
        assert app.consume(max_messages=1, timeout=10) == 1
    assert laravel("finish", seconds_ahead=60) == original


@pytest.mark.parametrize("data", [[], [[]], [[1, 2]], [7], ["é"]], ids=repr)
def test_so_does_a_native_job_whose_data_is_no_object(laravel, url, redis_url, queue, data):
    laravel("push_with_data", data=data)
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        original = client.lrange(f"{APP_PREFIX}queues:{queue}", 0, -1)
    with BabelQueue(url, queue=queue, on_unknown_urn="release") as app:
        app.register("urn:other", lambda data: None)
        assert app.consume(max_messages=1, timeout=10) == 1
        assert app.stats().dead == 0
    assert laravel("finish", seconds_ahead=60) == original


def test_an_envelope_whose_data_is_no_object_is_poison_even_so(laravel, url, queue):
    laravel("push_raw", body=f'{{"job":"{URN}","data":"","meta":{{}},"attempts":0}}')
    with BabelQueue(url, queue=queue, on_unknown_urn="release") as app:
        app.register("urn:other", lambda data: None)
        assert app.consume(max_messages=1, timeout=10) == 1
        assert app.stats().dead == 1


@pytest.mark.parametrize(
    ("sent", "retried"),
    [
        (99_999_999_999_999, 99_999_999_999_999),
        (100_000_000_000_001, 1e14),
        (9007199254740993, 9007199254741000.0),
        (0.1234567890123456, 0.12345678901235),
        (10.0, 10),
        ([], {}),
        ("9007199254740993", "9007199254740993"),
    ],
    ids=repr,
)
def test_what_a_retry_by_laravel_does_to_a_value(laravel, url, later, queue, sent, retried):
    with BabelQueue(url, queue=queue) as app:
        app.publish(URN, {"value": sent})
    [first] = laravel("release")
    [second] = drain(later.open(queue))
    values = [json.loads(body)["data"]["value"] for body in (first, second)]
    assert repr(values) == repr([sent, retried])
