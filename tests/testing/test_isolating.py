import asyncio
import sqlite3

import pytest

from babelqueue import BabelQueue, RateLimit
from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.testing import drain, isolate

pytestmark = pytest.mark.usefixtures("patient_with_the_store")


@pytest.fixture
def app(tmp_path):
    with BabelQueue(f"sqlite:///{tmp_path}/real.db", state=f"sqlite:///{tmp_path}/state.db") as app:
        yield app


def test_each_block_starts_empty_and_leaves_the_real_servers_untouched(app, tmp_path):
    double = app.job("urn:double", track=True, limits=[RateLimit("1/h")])(lambda it: it["n"] * 2)
    earlier = "none"
    for n in (1, 2):
        with isolate(app):
            assert (app.stats().ready, app.paused_queues()) == (0, frozenset())
            assert app.job_handle(earlier).status().state == "unknown"
            handle = double.enqueue({"n": n})
            assert handle.status().state == "queued"
            assert drain(app) == 1
            assert handle.result(0) == n * 2
            earlier = asyncio.run(double.aenqueue({"n": 0})).id
            with app.receive("other", timeout=0) as message:
                assert message is None
            app.pause()
    assert list(tmp_path.iterdir()) == []


def test_the_app_returns_to_its_own_servers_even_after_a_failure(app):
    job = app.job("urn:a", track=True)(lambda data: 7)
    waiting = asyncio.run(job.aenqueue({}))
    with pytest.raises(KeyError), isolate(app):
        assert app.stats().ready == 0
        asyncio.run(job.aenqueue({}))
        raise KeyError
    later = asyncio.run(job.aenqueue({}))
    assert drain(app) == 2
    assert (waiting.result(0), later.result(0)) == (7, 7)


def test_it_refuses_what_the_apps_own_broker_refuses():
    with isolate(BabelQueue("amqp://127.0.0.1:1")) as app:
        with pytest.raises(UnsupportedError, match="RabbitMQ does not support priority"):
            app.publish("urn:a", {}, priority=1)
        with pytest.raises(ConfigurationError, match="state="):
            app.publish("urn:a", {}, track=True)
        app.publish("urn:a", {})
        assert app.stats().ready == 1


def test_a_worker_in_the_block_leaves_the_real_outbox_alone(tmp_path):
    outbox = tmp_path / "shop.db"
    with BabelQueue("memory://", outbox=f"sqlite:///{outbox}") as app:
        app.register("urn:a", lambda data: None)
        with sqlite3.connect(outbox) as connection:
            app.publish("urn:a", {}, connection=connection)
        connection.close()
        with isolate(app):
            assert app.run(burst=True, timeout=0.05) == 0
        assert app.run(max_messages=1, timeout=None) == 1
