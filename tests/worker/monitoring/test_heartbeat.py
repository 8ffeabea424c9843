import asyncio
import logging
import os
import re
import threading
import time
from pathlib import Path

import pytest

from babelqueue import BabelQueue, ConcurrencyLimit, RateLimit, __version__
from babelqueue.admin.health import Limits, check_health
from babelqueue.admin.history import read_history
from babelqueue.admin.jobs import job_status
from babelqueue.admin.queues import known_queues
from babelqueue.admin.workers import list_workers
from babelqueue.exceptions import TransportError
from babelqueue.state.sqlite import SqliteState
from tests.servers.redis_node import Node
from tests.state.conftest import cluster, url_of  # noqa: F401
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("quick_heartbeats", "patient_with_the_store")

QUEUES_ONLY = """
ACL SETUSER babelqueue on >PASSWORD ~orders ~orders:* ~orders.dlq ~orders.dlq:*
  +select +time +eval +evalsha +exists +expire +del +unlink
  +rpush +lpush +llen +lrange +ltrim +lpos +lset +lrem +lindex +lmove +blmove
  +zadd +zrem +zcard +zcount +zrange +zmscore +hget +hincrby +hdel +hlen
"""
"""The user that the manual of 0.1.0 gave."""


class WatchedStore(SqliteState):
    commits = 0

    def before_commit(self):
        pass

    def commit(self, groups, *, durable=True):
        self.commits += 1
        self.before_commit()
        return super().commit(groups, durable=durable)


@pytest.fixture
def store():
    return WatchedStore.from_url("memory://")


@pytest.fixture
def watched(store):
    with BabelQueue("memory://", state=store) as app:
        app.register("urn:x", lambda data: None)
        yield app


@pytest.fixture
def restricted(tmp_path):
    with Node(tmp_path / "redis") as server:
        server.client.execute_command(*QUEUES_ONLY.split())
        url = server.url.replace("//", "//babelqueue:PASSWORD@")
        with BabelQueue(url, queue="orders") as app:
            yield app, server.client


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis", "cluster"])
def test_a_worker_is_listed_with_its_job_until_it_stops(kind, url_of, queue, running):  # noqa: F811
    gate, began = threading.Event(), time.time()
    with BabelQueue(url_of(kind), queue=queue, concurrency=3) as app:
        app.register("urn:x", lambda data: gate.wait(30))
        message_id = app.publish("urn:x", {})
        with running(app):
            (worker,) = wait_until(lambda: [it for it in list_workers(app, queue) if it.busy])
            gate.set()
            wait_until(lambda: list_workers(app, queue)[0].running == [])
        assert list_workers(app, queue) == []
        assert read_history(app, queue).totals.handled == 1
    assert (worker.pid, worker.version, worker.is_alive) == (os.getpid(), __version__, True)
    assert (worker.queues, worker.concurrency, worker.busy) == ([queue], 3, 1)
    assert 10e6 < worker.memory < 100e9
    (job,) = worker.running
    assert (job.queue, job.urn, job.id) == (queue, "urn:x", message_id)
    assert began - 1 < worker.started_at < job.started_at + 1 < time.time() + 2


def test_only_twenty_running_jobs_are_named_and_their_text_is_bounded(app, running):
    gate = threading.Event()

    @app.handler(urn := "urn:" + "x" * 5000)
    async def wait(data):
        while not gate.is_set():
            await asyncio.sleep(0.01)

    body = '{"job":"%s","data":{},"meta":{"id":"\\ud800"}}'
    for _ in range(30):
        app.transport.publish("default", body % urn)
    with running(app, concurrency=30):
        (worker,) = wait_until(lambda: [it for it in list_workers(app) if it.busy == 30])
        gate.set()
    assert len(worker.running) == 20
    assert max(len(job.urn) for job in worker.running) < 220


def test_messages_cause_no_writes_of_their_own(watched, store, monkeypatch):
    monkeypatch.setattr("babelqueue.worker.monitoring.records.BEAT_EVERY", 3600)
    watched.publish_many("urn:x", [{}] * 500)
    watched.run(max_messages=500)
    assert store.commits == 2
    assert read_history(watched).totals.handled == 500


def test_an_outage_of_the_store_loses_no_count_and_warns_once(watched, store, running, caplog):
    def fail():
        raise TransportError("the store is away")

    store.before_commit = fail
    with running(watched):
        watched.publish_many("urn:x", [{}] * 50)
        wait_until(lambda: watched.stats().ready == 0 and store.commits > 3)
        del store.before_commit
        wait_until(lambda: read_history(watched).totals.handled == 50)
    assert caplog.text.count("the store is away") == 1


def test_a_store_that_hangs_holds_up_neither_jobs_nor_the_stop(watched, store, monkeypatch):
    monkeypatch.setattr("babelqueue.worker.monitoring.heartbeat.LAST_BEAT_TIMEOUT", 0.05)
    answers = threading.Event()
    store.before_commit = answers.wait
    watched.publish_many("urn:x", [{}] * 50)
    try:
        assert watched.run(max_messages=50) == 50
    finally:
        answers.set()


def test_a_redis_user_without_the_store_works_quietly(restricted, running, caplog):
    (app, server), handled = restricted, threading.Event()
    caplog.set_level(logging.INFO)
    app.register("urn:x", lambda data: handled.set())
    app.publish("urn:x", {})
    with running(app):
        wait_until(lambda: handled.is_set() and "cannot be listed" in caplog.text)
    about_the_store = [it for it in caplog.records if "babelqueue:state" in it.getMessage()]
    assert [it.levelname for it in about_the_store] == ["INFO"]
    assert sum(it["count"] for it in server.acl_log() if "state" in it["object"]) <= 2
    app.publish("urn:x", {})
    assert [(it.name, it.is_paused) for it in known_queues(app)] == [("orders", None)]
    assert check_health(app, [], Limits()).status == "healthy"


def test_the_documented_permissions_cover_all_that_uses_the_store(restricted, running):
    app, server = restricted
    manual = (Path(__file__).parents[3] / "docs/operating/state.md").read_text()
    server.execute_command(*re.search(r"^ACL SETUSER .*?(?=\n```)", manual, re.M | re.S)[0].split())
    limits = [RateLimit("1000/s"), ConcurrencyLimit(1)]
    app.register("urn:x", lambda data: 7, track=True, limits=limits)
    app.pause()
    with app.batch() as batch:
        member = batch.add("urn:x", {})
    cancelled = app.publish("urn:x", {}, debounce_key="k")
    assert app.job_handle(cancelled).cancel()
    with running(app):
        wait_until(lambda: list_workers(app))
        assert job_status(app, member).state == "queued"
        app.resume()
        assert app.job_handle(member).result(30) == 7
        wait_until(lambda: batch.status().state == "finished")
    assert read_history(app).totals.handled == 1
    # Only the optional check of durability is refused.
    refused = {entry["object"] for entry in server.acl_log()}
    assert {it for it in refused if "client" not in it} <= {"info", "config|get"}
