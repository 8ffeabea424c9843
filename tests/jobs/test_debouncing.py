import asyncio
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from babelqueue import JobCancelled
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.jobs import coordinator
from babelqueue.jobs.limits.limiter import Limiter
from babelqueue.state import thread as state_thread
from babelqueue.testing import drain
from tests.support import wait_until

URN = "urn:test:reindex"


def test_only_the_newest_of_each_key_and_urn_runs(site):
    producer, worker, ran = site.app(), site.app(), []
    for urn in (URN, "urn:other"):
        worker.register(urn, lambda data: ran.append(data["n"]))
    for n in range(6):
        producer.publish(URN, {"n": n}, debounce_key=f"product-{n % 2}")
    producer.publish("urn:other", {"n": 6}, debounce_key="product-0")
    worker.run(max_messages=7, timeout=None)
    assert (sorted(ran), worker.stats().dead) == ([4, 5, 6], 0)


def test_an_update_during_the_run_runs_afterwards(site):
    events, started, gate = [], threading.Event(), site.gate()

    def handler(data):
        events.append(("start", data["n"]))
        started.set()
        gate.wait()
        events.append(("end", data["n"]))

    for _ in range(2):
        (app := site.app(concurrency=4)).register(URN, handler)
        site.work(app)
    app.publish(URN, {"n": 1}, debounce_key="k")
    started.wait()
    for n in (2, 3):
        app.publish(URN, {"n": n}, debounce_key="k")
        wait_until(lambda: not app.stats().ready)
    gate.set()
    wait_until(lambda: ("end", 3) in events)
    assert events == [("start", 1), ("end", 1), ("start", 3), ("end", 3)]


def test_an_older_message_does_not_run_after_a_newer_one_has(local, monkeypatch):
    slow, other, ran = local.app(), local.app(), []
    for app in (slow, other):
        app.register(URN, lambda data: ran.append(data["n"]))
    slow.publish(URN, {"n": 1}, debounce_key="k")
    sync, has_stalled = Limiter.sync, []

    def stall_before_taking_the_slot(limiter, asking, upcoming):
        if asking and not has_stalled:
            has_stalled.append(True)
            other.publish(URN, {"n": 2}, debounce_key="k")
            other.run(max_messages=1, timeout=None)
        sync(limiter, asking, upcoming)

    monkeypatch.setattr(Limiter, "sync", stall_before_taking_the_slot)
    monkeypatch.setattr(coordinator, "READ_VALID_FOR", 60)
    monkeypatch.setattr(state_thread, "PATIENCE", 60)
    slow.run(max_messages=1, timeout=None)
    assert ran == [2]


def test_concurrent_async_publishes_leave_the_last(local):
    app, ran = local.app(), []
    job = app.job(URN, track=True)(lambda data: ran.append(data["n"]))

    async def publish():
        return await asyncio.gather(*[job.aenqueue({"n": n}, debounce_key="k") for n in range(50)])

    handles = asyncio.run(publish())
    drain(app)
    assert ran == [49]
    with pytest.raises(JobCancelled, match="newer message"):
        handles[0].result(0)


def test_a_newer_message_that_was_never_sent_supersedes_nothing(local, monkeypatch):
    app, ran = local.app(), []
    app.register(URN, ran.append)
    app.publish(URN, {"n": 1}, debounce_key="k")
    with pytest.raises(KeyError), app.transaction():
        app.publish(URN, {"n": 2}, debounce_key="k")
        raise KeyError
    with closing(sqlite3.connect(local.url.removeprefix("sqlite:///"))) as connection:
        app.publish(URN, {"n": 3}, debounce_key="k", connection=connection)
        connection.rollback()
    with monkeypatch.context() as patch, pytest.raises(TransportError):
        patch.setattr(app.transport, "send", refuse)
        app.publish(URN, {"n": 4}, debounce_key="k")
    drain(app)
    assert ran == [{"n": 1}]


def test_a_slow_publisher_whose_job_has_run_does_not_supersede_a_later_update(local, monkeypatch):
    slow, other, ran = local.app(), local.app(), []
    other.register(URN, lambda data: ran.append(data["n"]))
    send = slow.transport.send

    def send_and_stall(messages):
        send(messages)
        drain(other)
        time.sleep(0.002)
        other.publish(URN, {"n": 2}, debounce_key="k")

    monkeypatch.setattr(slow.transport, "send", send_and_stall)
    slow.publish(URN, {"n": 1}, debounce_key="k")
    drain(other)
    assert ran == [1, 2]


def test_when_the_store_fails_the_publish_succeeds_and_both_run(local, monkeypatch):
    app, ran = local.app(), []
    app.register(URN, ran.append)
    app.publish(URN, {"n": 1}, debounce_key="k")
    with monkeypatch.context() as patch:
        patch.setattr(app.features.state("a test"), "commit", refuse)
        app.publish(URN, {"n": 2}, debounce_key="k")
    drain(app)
    assert ran == [{"n": 1}, {"n": 2}]


def refuse(*arguments, **options):
    raise TransportError("it is down")


def test_options_that_contradict_it_are_refused(local):
    app = local.app()
    with pytest.raises(ConfigurationError, match="choose one"):
        app.publish(URN, {}, debounce_key="k", dedupe_key="k")
    with pytest.raises(ConfigurationError, match="only the last"):
        app.publish_many(URN, [{}], debounce_key="k")
