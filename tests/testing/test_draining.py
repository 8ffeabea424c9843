import asyncio
import threading

import pytest

from babelqueue import BabelQueue, Retry, UnknownUrnError, headers_from_context
from babelqueue.exceptions import ConfigurationError
from babelqueue.testing import adrain, drain


@pytest.fixture
def app():
    with BabelQueue("memory://", max_attempts=3, retry_backoff=3600, concurrency=8) as app:
        yield app


def test_delayed_messages_run_at_once_in_due_order_on_this_thread(app):
    seen = []
    app.register("urn:a", lambda data: seen.append((data["delay"], threading.get_ident())))
    for delay in (7200, 0, 3600):
        app.publish("urn:a", {"delay": delay}, delay=delay)
    app.publish("urn:a", {}, delay=60, queue="other")
    assert drain(app) == 3
    assert seen == [(delay, threading.get_ident()) for delay in (0, 3600, 7200)]
    assert app.stats("other").delayed == 1


def test_messages_with_a_key_keep_their_order(app):
    seen = []
    app.register("urn:a", lambda data: seen.append(data["n"]))
    for n, delay in enumerate((7200, 3600, 0)):
        app.publish("urn:a", {"n": n}, delay=delay, key="k")
    drain(app)
    assert seen == [0, 1, 2]


def test_what_handlers_publish_is_drained_too(app):
    app.register("urn:a", lambda data: app.publish("urn:b", {}, queue="first", delay=60))
    app.register("urn:b", lambda data: None)
    app.publish("urn:a", {}, queue="second")
    assert drain(app, ["first", "second"]) == 2


def test_a_handlers_error_is_raised_and_nothing_is_lost(app):
    app.register("urn:a", lambda data: 1 / data["n"])
    app.publish_many("urn:a", [{"n": 0}, {"n": 1}])
    with pytest.raises(ZeroDivisionError):
        drain(app)
    assert app.transport.size("default") == 2
    assert drain(app, raise_errors=False) == 3
    assert app.stats().dead == 1


def test_a_failed_test_inside_a_handler_is_never_swallowed(app):
    app.register("urn:a", lambda data: pytest.fail("no"))
    app.publish("urn:a", {})
    with pytest.raises(pytest.fail.Exception):
        drain(app, raise_errors=False)


def test_retry_is_an_error_only_when_the_attempts_run_out(app):
    runs = []

    @app.handler("urn:a")
    def postpone(data):
        runs.append(data)
        raise Retry(after=3600)

    app.publish("urn:a", {})
    with pytest.raises(Retry):
        drain(app)
    assert len(runs) == 3


def test_an_unknown_urn_is_an_error(app):
    app.publish("urn:a", {})
    with pytest.raises(UnknownUrnError):
        drain(app)


def test_a_released_message_is_delivered_once_and_stays_in_the_queue():
    with BabelQueue("memory://", on_unknown_urn="release") as app:
        app.publish("urn:a", {})
        assert (drain(app), app.stats().ready) == (1, 1)


def test_max_messages_ends_a_handler_that_schedules_itself(app):
    app.register("urn:a", lambda data: app.publish("urn:a", {}, delay=60))
    app.publish("urn:a", {})
    assert (drain(app, max_messages=5), app.stats().delayed) == (5, 1)


@pytest.mark.parametrize("run", [drain, lambda app: asyncio.run(adrain(app))])
def test_async_handlers_are_awaited_each_in_its_own_context(app, run):
    seen = []

    @app.handler("urn:a")
    async def on_loop(data):
        await asyncio.sleep(0)
        seen.append(1 / int(headers_from_context()["n"]))

    for n in "120":
        app.publish("urn:a", {}, headers={"n": n})
    with pytest.raises(ZeroDivisionError):
        run(app)
    assert seen == [1, 0.5]


def test_drain_on_an_event_loop_points_to_adrain(app):
    async def test():
        drain(app)

    with pytest.raises(ConfigurationError, match="adrain"):
        asyncio.run(test())


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka", "sqs"])
def test_backoff_is_skipped_on_each_broker(server_url, queue, broker):
    url = server_url(broker) + (f"?group_id={queue}" if broker == "kafka" else "")
    with BabelQueue(url, queue=queue, max_attempts=3, retry_backoff=3600) as app:
        app.transport.admin.setup(queue, app.dead_letter_queue_of(queue))
        app.register("urn:a", lambda data: 1 / 0)
        app.publish("urn:a", {})
        assert drain(app, raise_errors=False, max_messages=3, timeout=30) == 3
        assert app.transport.pop(app.dead_letter_queue_of(queue), 30)
