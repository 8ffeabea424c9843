import asyncio
import threading
import time
from contextlib import closing

import pytest

from babelqueue import BabelQueue, Reject
from babelqueue.core.context import current_call
from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import ConfigurationError
from babelqueue.testing import adrain
from tests.support import wait_until


def fail_some(data):
    if data["fails"]:
        raise ValueError("no")


def test_each_event_is_announced_once_and_a_failing_hook_changes_nothing(caplog):
    app, events = BabelQueue("memory://", max_attempts=2), []
    for name in ("published", "succeeded", "retried", "dead"):
        app.on(name)(lambda event: 1 / 0)
        app.on(name)(events.append)
    app.register("urn:x", fail_some)
    good, bad = app.publish_many("urn:x", [{"fails": False}, {"fails": True}])
    app.run(max_messages=3)
    assert [(event.name, event.id, event.attempts, event.reason) for event in events] == [
        ("published", good, 0, None),
        ("published", bad, 0, None),
        ("succeeded", good, 0, None),
        ("retried", bad, 1, "no"),
        ("dead", bad, 2, "no"),
    ]
    assert (app.stats().ready, app.stats().dead) == (0, 1)
    assert caplog.text.count("hook failed") == 5


def test_what_was_not_published_is_not_announced(app):
    events = []
    app.on("published")(events.append)
    first = app.publish("urn:x", {}, dedupe_key="k")
    app.publish("urn:x", {}, dedupe_key="k")
    with pytest.raises(KeyError), app.transaction():
        app.publish("urn:x", {})
        raise KeyError
    assert [event.id for event in events] == [first]


def test_a_hook_that_would_never_run_is_refused(app):
    async def hook(event):
        pass

    with pytest.raises(ConfigurationError, match="plain function"):
        app.on("dead")(hook)
    with pytest.raises(ConfigurationError, match="succeeded"):
        app.on("success")(print)


def test_backoff_may_be_a_function_of_the_attempt_and_the_error():
    waits = {1: 0.01, 2: 0.02}
    app = BabelQueue("memory://", max_attempts=9, retry_backoff=lambda n, error: waits[n])
    delays = []
    app.on("retried")(lambda event: delays.append(event.delay))
    app.register("urn:x", fail_some)
    app.publish("urn:x", {"fails": True})
    app.run(max_messages=3, timeout=30)
    assert delays == [0.01, 0.02, 1]  # a function that raises means a second


def test_succeeded_does_not_fire_for_a_message_whose_lease_was_lost():
    with BabelQueue("memory://") as app:
        succeeded, ids = [], app.publish_many("urn:x", [{"lose": True}, {"lose": False}])
        app.on("succeeded")(lambda event: succeeded.append(event.id))

        @app.handler("urn:x")
        def lose_the_lease(data):
            if data["lose"]:
                delivery = current_call.get().delivery
                with closing(app.transport.open("default")) as other:
                    assert other.settle([Settlement(Action.ACK, delivery)]) == []

        app.run(max_messages=2)
    assert succeeded == ids[1:]


@pytest.mark.parametrize(
    "run",
    [lambda app: app.run(max_messages=1), lambda app: asyncio.run(adrain(app, raise_errors=False))],
)
def test_an_async_handler_does_not_put_hooks_on_the_event_loop(app, run):
    loops = []
    app.on("dead")(lambda event: loops.append(asyncio._get_running_loop()))

    @app.handler("urn:x")
    async def reject(data):
        raise Reject

    app.publish("urn:x", {})
    run(app)
    assert loops == [None]


def test_slow_hooks_run_side_by_side_and_all_finish_before_the_run_returns(app):
    together, done = threading.Barrier(4), []
    app.on("succeeded")(lambda event: done.append(together.wait(30)))
    app.register("urn:x", lambda data: None)
    app.publish_many("urn:x", [{}] * 4)
    app.run(max_messages=4, concurrency=4)
    assert sorted(done) == [0, 1, 2, 3]


def test_a_stuck_hook_stops_the_worker_taking_more(app, running):
    gate, handled = threading.Event(), []
    app.on("succeeded")(lambda event: gate.wait())
    app.register("urn:x", handled.append)
    app.publish_many("urn:x", [{}] * 100)
    with running(app):
        wait_until(lambda: handled and app.stats().in_flight == 0)
        time.sleep(0.2)
        assert len(handled) < 10
        gate.set()
        wait_until(lambda: len(handled) == 100)


def test_a_run_that_ends_by_itself_waits_for_every_hook():
    with BabelQueue("memory://", shutdown_timeout=0, max_attempts=1) as app:
        fired = []
        app.on("dead")(lambda event: fired.append(time.sleep(0.02)))
        app.register("urn:x", lambda data: 1 / data["n"])
        app.publish_many("urn:x", [{"n": 1}] * 2_000 + [{"n": 0}] * 50)
        app.run(max_messages=2_050)
    assert len(fired) == 50


def test_a_failing_hook_does_not_log_the_error_that_the_handler_was_dealing_with(app, caplog):
    @app.on("published")
    def fail_with_a_cause(event):
        try:
            raise OSError
        except OSError as error:
            raise RuntimeError from error

    try:
        raise ValueError("s3" + "cr3t")
    except ValueError:
        app.publish("urn:x", {})
    assert "OSError" in caplog.text
    assert "s3cr3t" not in caplog.text
