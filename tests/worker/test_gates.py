import time

import pytest

from babelqueue import BabelQueue, Reject
from tests.support import QUICK_RETRIES, wait_until


def test_a_rate_limit_spaces_messages_out_across_queues_and_lanes():
    app, starts = BabelQueue("memory://", rate_limit=50, concurrency=8), []
    app.register("urn:x", lambda data: starts.append(time.monotonic()))
    for queue in "ab":
        app.publish_many("urn:x", [{}] * 100, queue=queue)
    before = time.monotonic()
    assert app.run(["a", "b"], max_messages=30) == 30
    # The first is free, and each queue may reserve once on the same allowance.
    assert max(starts) - before >= (30 - 4) / 50


def test_an_open_breaker_uses_no_attempts_and_closes_after_a_success(running):
    app = BabelQueue(
        "memory://", breaker_failures=3, breaker_pause=0.05, max_attempts=5, retry_backoff=0
    )
    down, failures, handled = True, [], []

    @app.handler("urn:x")
    def handle(data, meta, envelope):
        if down and data["n"] >= 200:
            failures.append(data["n"])
            raise ConnectionError
        handled.append(envelope["attempts"])

    app.publish_many("urn:x", ({"n": n} for n in range(1000)))
    with running(app):
        wait_until(lambda: len(failures) >= 7)
        down = False
        wait_until(lambda: len(handled) == 1000)
    assert (sum(handled), app.stats().dead) == (3, 0)


def test_an_open_breaker_holds_no_messages(running):
    app = BabelQueue("memory://", breaker_failures=1, breaker_pause=600, concurrency=1)
    runs = []

    @app.handler("urn:x")
    def handle(data):
        runs.append(data)
        if len(runs) > 300:
            raise ConnectionError

    app.publish_many("urn:x", [{}] * 1000)
    with running(app):
        wait_until(lambda: len(runs) > 300 and app.stats().ready == 700)
    assert len(runs) == 301


@pytest.mark.parametrize("urn", ["urn:rejects", "urn:unknown"])
def test_bad_messages_do_not_open_the_breaker(urn):
    app = BabelQueue("memory://", breaker_failures=2, breaker_pause=600, max_attempts=1)

    @app.handler("urn:rejects")
    def reject(data):
        raise Reject

    app.publish_many(urn, [{}] * 10)
    app.run(max_messages=10)
    assert app.stats().dead == 10


@pytest.mark.parametrize("key", [None, "one line"])
def test_messages_that_always_fail_do_not_keep_the_breaker_open(key):
    app, handled = (
        BabelQueue("memory://", breaker_failures=2, breaker_pause=0.001, **QUICK_RETRIES),
        [],
    )
    app.register("urn:bad", lambda data: 1 / 0)
    app.register("urn:good", handled.append)
    app.publish_many("urn:bad", [{}] * 3, key=key)
    app.publish_many("urn:good", [{}] * 5, key=key)
    app.run(burst=True, timeout=0.5)
    assert (len(handled), app.stats().dead) == (5, 3)
