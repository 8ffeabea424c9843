import asyncio
import threading

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import HandlerTimeoutError


def test_an_async_handler_is_cancelled_and_the_worker_carries_on():
    app, cancelled = BabelQueue("memory://", max_attempts=2), []

    @app.handler("urn:x", timeout=0.02)
    async def handle(data):
        try:
            await asyncio.sleep(data["seconds"])
        except asyncio.CancelledError:
            cancelled.append(data)
            raise

    app.publish("urn:x", {"seconds": 600})
    assert app.run(max_messages=2, timeout=30) == 2
    [dead] = app.storage.messages("default.dlq")
    assert (len(cancelled), "timeout of 0.02 s" in dead.last_error) == (2, True)


def test_a_thread_that_comes_back_late_settles_nothing():
    app, failed, events = BabelQueue("memory://", retry_backoff=600), threading.Event(), []
    app.on("retried")(lambda event: failed.set())
    app.on("succeeded")(events.append)
    app.register("urn:x", lambda data: failed.wait(30), timeout=0.02)
    app.publish("urn:x", {})
    with pytest.raises(HandlerTimeoutError):
        app.run()
    assert (events, app.stats().delayed) == ([], 1)


def test_a_handler_within_its_timeout_is_left_alone(app):
    app.register("urn:x", lambda data: None, timeout=600)
    app.publish_many("urn:x", [{}] * 100)
    assert app.run(max_messages=100) == 100
