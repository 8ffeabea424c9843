import asyncio
import threading

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.worker import pump
from babelqueue.worker.shutdown import IdleTimer
from tests.contract.brokers.embedded import Sqlite
from tests.support import wait_until


def counts(app):
    stats = app.stats()
    return stats.ready + stats.delayed, stats.in_flight, stats.dead


@pytest.mark.parametrize("most", [0, 1, 777])
def test_max_messages_takes_no_more_and_leaves_nothing_held(app, most):
    seen = []
    app.register("urn:x", seen.append)
    for queue in "ab":
        app.publish_many("urn:x", [{}] * 1000, queue=queue)
    assert app.consume(["a", "b"], max_messages=most, concurrency=3) == len(seen) == most
    assert app.stats("a").ready + app.stats("b").ready == 2000 - most


def test_a_run_that_stalls_through_its_idle_time_must_look_once_more():
    now = 0
    timer = IdleTimer(1, 1, lambda: now)
    timer.note_empty("orders")
    now = 5
    timer.note_empty("orders", at_the_latest=0.25)
    assert not timer.has_run_out()
    timer.note_empty("orders", at_the_latest=5.25)
    assert timer.has_run_out()


def test_a_burst_ends_though_it_keeps_releasing_another_workers_message():
    app = BabelQueue("memory://", on_unknown_urn="release", unknown_urn_release_delay=0.02)
    app.publish("urn:theirs", {})
    app.register("urn:unused", lambda data: None)
    assert app.run(burst=True, timeout=0.1) >= 1
    assert app.transport.size("default") == 1


def test_a_backlog_in_one_queue_does_not_hold_up_another(app, running):
    seen = []

    @app.handler("urn:bulk")
    def bulk(data):
        seen.append("bulk")
        app.publish("urn:bulk", {}, queue="bulk")

    app.register("urn:urgent", lambda data: seen.append("urgent"))
    app.publish_many("urn:bulk", [{}] * 2000, queue="bulk")
    with running(app, ["bulk", "urgent"]):
        wait_until(lambda: seen)
        app.publish("urn:urgent", {}, queue="urgent")
        wait_until(lambda: "urgent" in seen)


def test_what_was_reserved_ahead_goes_back_when_a_handler_turns_slow(app, running):
    stuck, finish, seen = threading.Event(), threading.Event(), []

    @app.handler("urn:x")
    def handle(data, meta, envelope):
        seen.append((data["n"], envelope["attempts"]))
        if data["n"] == 500:
            stuck.set()
            finish.wait(30)

    app.publish_many("urn:x", ({"n": n} for n in range(1000)))
    with running(app):
        assert stuck.wait(30)
        wait_until(lambda: counts(app) == (499, 1, 0))
        finish.set()
        wait_until(lambda: len(seen) == 1000)
    assert seen == [(n, 0) for n in range(1000)]


@pytest.mark.parametrize("kind", ["threads", "async"])
def test_a_handler_that_outlasts_the_shutdown_has_its_message_released(kind):
    app, finish = BabelQueue("memory://", concurrency=2, shutdown_timeout=0.05), threading.Event()

    def block(data):
        app.stop()
        finish.wait(30)

    async def wait(data):
        app.stop()
        await asyncio.sleep(30)

    app.register("urn:x", block if kind == "threads" else wait)
    app.publish("urn:x", {})
    assert app.run() == 0
    assert counts(app) == (1, 0, 0)
    finish.set()


def test_cancelling_serve_lets_the_running_handler_finish(app):
    async def main():
        @app.handler("urn:x")
        async def handle(data):
            serving.cancel()
            await asyncio.sleep(0.05)

        await app.apublish_many("urn:x", [{}, {}])
        serving = asyncio.create_task(app.serve())
        with pytest.raises(asyncio.CancelledError):
            await serving

    asyncio.run(main())
    assert counts(app) == (1, 0, 0)


def test_a_keyboard_interrupt_releases_the_message_and_ends_the_run(app):
    @app.handler("urn:x")
    def handle(data):
        raise KeyboardInterrupt

    app.publish("urn:x", {})
    with pytest.raises(KeyboardInterrupt):
        app.run(handle_signals=False)
    assert '"attempts":0' in app.transport.pop("default", 0).body


def test_a_stop_that_comes_just_before_the_first_run_is_not_lost(app):
    app.register("urn:x", lambda data: None)
    app.publish("urn:x", {})
    app.stop()
    assert app.run() == 0
    app.stop()
    assert app.run(max_messages=1) == 1


def test_run_inside_an_event_loop_points_to_serve(app):
    async def handle(data):
        pass

    async def main():
        app.run()

    app.register("urn:x", handle)
    with pytest.raises(ConfigurationError, match="serve"):
        asyncio.run(main())


def test_a_run_that_should_end_raises_when_the_broker_stays_down(tmp_path, monkeypatch):
    monkeypatch.setattr(pump, "FINITE_RUN_OUTAGE", 0.1)
    app = BabelQueue(f"sqlite:///{tmp_path}/missing/q.db")
    app.register("urn:unused", lambda data: None)
    with pytest.raises(TransportError, match="folder must exist"):
        app.run(burst=True, timeout=0.1)


def test_a_queue_cannot_be_its_own_dead_letter_queue():
    with pytest.raises(ConfigurationError, match="its own dead-letter queue"):
        BabelQueue("memory://", dead_letter_queue="failed").run("failed")


def test_a_loop_that_ends_under_serve_releases_the_message_without_using_an_attempt(app):
    async def main():
        started = asyncio.Event()

        @app.handler("urn:x")
        async def handle(data):
            started.set()
            await asyncio.sleep(60)

        app.publish("urn:x", {})
        serving = asyncio.create_task(app.serve())
        await started.wait()
        return serving

    asyncio.run(main())
    assert '"attempts":0' in app.transport.pop("default", 0).body


@pytest.mark.parametrize("count", [1, 2500])
def test_a_run_that_should_end_raises_when_settlements_stay_refused(tmp_path, monkeypatch, count):
    monkeypatch.setattr(pump, "FINITE_RUN_OUTAGE", 0.2)
    broker = Sqlite(Sqlite.address_in(tmp_path))
    app = BabelQueue(broker.address, on_unknown_urn="dead_letter")
    app.register("urn:unused", lambda data: None)
    app.publish_many("urn:x", [{}] * count)
    with broker.refusing_writes("default.dlq"), pytest.raises(TransportError, match=r"\.dlq"):
        app.run(burst=True, timeout=0.1)
    assert counts(app) == (count, 0, 0)


def test_without_a_timeout_a_run_waits_for_all_of_max_messages(app):
    app.register("urn:x", lambda data: None)
    threading.Timer(1.3, app.publish, ["urn:x", {}]).start()
    assert app.consume(max_messages=1, timeout=None) == 1
    with pytest.raises(ConfigurationError, match="burst"):
        app.consume(burst=True, timeout=None)
