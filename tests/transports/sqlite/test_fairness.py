import sqlite3
import threading
import time
from contextlib import closing

import pytest

from babelqueue import BabelQueue
from babelqueue.backends.sqlite.database import Database
from babelqueue.core.messages import Action, Settlement
from tests.support import wait_until


@pytest.mark.parametrize("limit", [1, 20])
@pytest.mark.parametrize("options", [{}, {"priority": 5}])
def test_messages_that_are_released_again_and_again_starve_no_other(limit, options):
    app = BabelQueue("memory://")
    app.publish_many("urn:unknown", [{}] * 200, **options)
    app.publish("urn:behind", {})
    app.publish("urn:delayed", {}, delay=0.01)
    time.sleep(0.01)
    consumer, handled = app.transport.open("default"), []
    for _ in range(600 // limit):
        held = consumer.reserve(limit, 0)
        assert len(held) == limit
        handled += [each for each in held if b"urn:unknown" not in each.body]
        unknown = [each for each in held if each not in handled]
        consumer.settle([Settlement(Action.RELEASE, each, delay=1e-6) for each in unknown])
    assert len(handled) == 2


@pytest.fixture
def many_queues(url):
    """A worker that idles on 100 queues. Gives what it has handled."""
    app, handled = BabelQueue(f"{url}?synchronous=normal&retry_after=9"), []
    app.register("urn:x", handled.append)
    worker = threading.Thread(target=app.run, args=[[f"q{n}" for n in range(100)]])
    worker.start()
    wait_until(lambda: len(app.storage.workers()) == 100)
    yield app, handled
    app.stop()
    worker.join()
    app.close()


def test_a_write_does_not_wake_every_idle_queue(many_queues, monkeypatch):
    (app, handled), run, calls = many_queues, Database.run, []
    monkeypatch.setattr(Database, "run", lambda *a, **k: calls.append(1) or run(*a, **k))
    started = time.monotonic()
    for n in range(30):
        app.publish("urn:x", {}, queue=f"q{n}", delay=n % 2 / 100)
        wait_until(lambda n=n: len(handled) > n)
    # Idle queues and the poller make about 500 calls a second; waking all costs 100 a write.
    assert len(calls) < 30 * 20 + 700 * (time.monotonic() - started)


def test_idle_queues_keep_their_heartbeats(many_queues, path):
    since = time.time()
    with closing(sqlite3.connect(path)) as file:
        wait_until(lambda: file.execute("SELECT min(seen_at) FROM workers").fetchone()[0] > since)
