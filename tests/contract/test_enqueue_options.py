"""Enqueue options through an app. The exported suite tests them at the transport."""

import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue import QueueFull
from babelqueue.core.features import Feature
from babelqueue.exceptions import DuplicateIdError
from babelqueue.testing import record
from babelqueue.testing.contract.rig import needs
from tests.contract.stage import across_processes
from tests.support import wait_until


@pytest.fixture
def app(stage):
    return stage.publisher


def drain(app):
    seen = []
    app.register("urn:x", lambda data: seen.append(data.get("n")), replace=True)
    app.run(burst=True, timeout=0)
    return seen


@needs(Feature.PRIORITY)
def test_higher_priorities_run_first_and_equals_in_order(app):
    for n, priority in enumerate([0, 5, -1, 5, None, 2]):
        app.publish("urn:x", {"n": n}, priority=priority)
    assert drain(app) == [1, 3, 5, 0, 4, 2]


@needs(Feature.EXPIRY, Feature.ORDERED_KEYS, Feature.STORAGE)
def test_an_expired_message_is_counted_and_never_handled(app):
    app.publish_many("urn:x", [{"n": "late"}] * 4500, ttl=0.01)
    late = app.publish("urn:x", {"n": "late"}, ttl=0.01, key="k")
    app.publish("urn:x", {"n": "behind it"}, ttl=600, key="k")
    wait_until(lambda: app.stats().expired == 4501)
    assert drain(app) == ["behind it"]
    assert (app.stats().expired, app.storage.inspect(app.queue, late).state) == (4501, "expired")


@needs(Feature.EXPIRY)
def test_a_message_that_expires_while_it_is_prefetched_is_not_handled(app):
    seen = []

    @app.handler("urn:x")
    def handle(data):
        seen.append(data["n"])
        if data["n"] == 300:
            time.sleep(max(expiry - time.time(), 0) + 0.01)

    app.publish_many("urn:x", ({"n": n} for n in range(301)))
    app.publish("urn:x", {"n": "late"}, ttl=0.15)
    expiry = time.time() + 0.15
    assert app.run(burst=True, timeout=0.05) == 301
    assert ("late" in seen, app.stats().expired) == (False, 1)


@needs(Feature.DEDUPE)
def test_a_duplicate_gives_the_first_id_and_does_not_count_as_published(app):
    with record(app) as published:
        first = app.publish("urn:x", {"n": 1}, dedupe_key="k")
        assert app.publish("urn:x", {"n": 2}, dedupe_key="k") == first
        assert asyncio.run(app.apublish("urn:x", {"n": 3}, dedupe_key="k")) == first
    assert ([each.id for each in published], drain(app)) == ([first], [1])


@needs(Feature.DEDUPE, Feature.PUBLISH_WITH_ACK)
def test_a_duplicate_that_goes_with_an_ack_does_not_count_as_published(app):
    app.publish("urn:x", {})
    with app.receive(), record(app) as published, app.transaction(ack=True):
        (only,) = {app.publish("urn:x", {}, dedupe_key="k") for _ in range(2)}
    assert [each.id for each in published] == [only]


@needs(Feature.OWN_IDS)
def test_a_conflict_over_an_own_id_raises_is_ignored_or_replaces(app):
    assert app.publish("urn:x", {"n": 1}, id="a") == "a"
    app.publish("urn:x", {"n": 2}, id="b")
    with pytest.raises(DuplicateIdError, match="'a'") as raised:
        app.publish("urn:x", {"n": "secret"}, id="a")
    assert "secret" not in str(raised.value)
    assert app.publish("urn:x", {"n": 3}, id="a", on_conflict="ignore") == "a"
    app.publish("urn:x", {"n": 4}, id="b", on_conflict="replace")
    assert drain(app) == [1, 4]


@needs(Feature.OWN_IDS)
def test_one_threads_conflict_fails_no_other_thread(app):
    def publish(number):
        with contextlib.suppress(DuplicateIdError):
            return app.publish("urn:x", {}, id=str(number // 2))

    with ThreadPoolExecutor(8) as pool:
        accepted = [each for each in pool.map(publish, range(400)) if each]
    assert sorted(map(int, accepted)) == list(range(200))
    assert app.stats().ready == 200


@needs(Feature.BACKPRESSURE)
def test_a_full_queue_raises_or_waits_for_room(stage):
    app = stage.app(max_pending=2)
    app.publish_many("urn:x", [{}, {}])
    with app.receive(), pytest.raises(QueueFull, match="max_pending is 2"):
        app.publish("urn:x", {}, timeout=0)
    app.publish("urn:x", {}, timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(app.publish_many, "urn:x", [{}] * 20)
        app.register("urn:x", lambda data: None)
        assert app.run(max_messages=22, timeout=30) == 22
    assert len(waiting.result()) == 20


@across_processes
@needs(Feature.BACKPRESSURE)
def test_max_pending_is_exact_across_processes(stage, app):
    program = """
import contextlib, sys
from babelqueue import BabelQueue, QueueFull
app = BabelQueue(sys.argv[1], queue=sys.argv[2], max_pending=150)
for _ in range(100):
    with contextlib.suppress(QueueFull):
        app.publish("urn:x", {}, timeout=0)
"""
    command = [sys.executable, "-c", program, stage.url, stage.queue]
    processes = [subprocess.Popen(command) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert app.stats().ready == 150
