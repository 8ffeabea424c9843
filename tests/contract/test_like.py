"""`memory://?like=` refuses what the real transport refuses, in the same words."""

import socket
from functools import partial

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import BabelQueueError, ConfigurationError, UnsupportedError
from babelqueue.testing import drain

REAL_URLS = {
    "sqlite": "sqlite://",
    "postgresql": "postgresql://127.0.0.1/shop",
    "redis": "redis://127.0.0.1",
    "redis&laravel=1": "redis://127.0.0.1?laravel=1",
    "redis+cluster": "redis+cluster://127.0.0.1",
    "valkey+sentinel": "valkey+sentinel://127.0.0.1/main",
    "unix": "unix:///redis.sock",
    "amqp": "amqp://127.0.0.1",
    "kafka": "kafka://127.0.0.1:9092",
    "kafka&retry_tiers_ms=5000": "kafka://127.0.0.1:9092?retry_tiers_ms=5000",
    "sqs": "sqs://eu-west-1",
    "sqs&fifo=1": "sqs://eu-west-1?fifo=1",
}


def publish(app, size=0, **options):
    app.publish("urn:x", {"text": "x" * size}, **options)


USES = [
    *(partial(publish, size=size) for size in (0, 995_000, 2**20, 2**24)),
    *(partial(publish, delay=delay) for delay in (1, 6, 901, 10**7)),
    *(
        partial(publish, queue=name)
        for name in ("a.b", "a b", "}a", "q" * 81, "q" * 251, "q" * 501)
    ),
    *(partial(publish, headers={name: "v"}) for name in ("a", "a b", "bq-job", "x-attempts")),
    *(partial(publish, key=key) for key in ("k", "é")),
    *(partial(publish, priority=priority) for priority in (0, 1)),
    partial(publish, headers=dict.fromkeys("abcde", "v")),
    partial(publish, ttl=60),
    partial(publish, dedupe_key="k"),
    partial(publish, id="mine"),
    lambda app: BabelQueue(transport=app.transport, max_pending=1) and None,
    lambda app: BabelQueue(transport=app.transport, subscribers={"a": ["b"]}).publisher.fan_out,
    lambda app: app.transaction() and None,
    lambda app: app.storage and None,
    lambda app: app.dead_letter_queue_of("orders"),
]


def outcome(use, app):
    try:
        return use(app)
    except BabelQueueError as error:
        return type(error), str(error)


@pytest.mark.parametrize("like", REAL_URLS)
def test_it_agrees_with_the_real_transport_and_connects_to_nothing(like, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    with BabelQueue(REAL_URLS[like]) as real, BabelQueue(f"memory://?like={like}") as app:
        monkeypatch.setattr(real.transport, "send", lambda messages: None)
        assert [outcome(use, app) for use in USES] == [outcome(use, real) for use in USES]


def test_what_it_accepts_is_handled_and_delays_are_skipped():
    app, handled = BabelQueue("memory://?like=sqs"), []
    app.register("urn:x", handled.append)
    app.publish("urn:x", {}, delay=900)
    with pytest.raises(UnsupportedError, match="at most 900 s"):
        app.publish("urn:x", {}, delay=901)
    assert (drain(app), handled) == (1, [{}])


def test_a_worker_cannot_read_a_queue_that_the_broker_could_not_have():
    app = BabelQueue("memory://?like=kafka")
    app.register("urn:x", print)
    with pytest.raises(ConfigurationError, match="a Kafka topic's name"):
        drain(app, "a b")


@pytest.mark.parametrize(
    "url, complaint",
    [
        ("memory://?like=reddis", "like=reddis is wrong: .* redis://"),
        ("memory://?like=", "scheme alone"),
        ("memory://?like=redis://localhost", "scheme alone"),
        ("memory://?like=redis&fifo=1", "'fifo' is unknown"),
        ("memory://?fifo=1", "unknown URL option 'fifo'"),
        ("sqlite://?like=redis", "on memory://, like"),
    ],
)
def test_a_wrong_url_is_refused(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        BabelQueue(url)
