"""Today's code reads each folder that `write_current.py` wrote.

jobs/test_stored_formats.py pins single records, and transports/postgres/files has its schema.
"""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from babelqueue import BabelQueue
from babelqueue.admin.history import read_history
from babelqueue.admin.schedules import list_schedules, run_schedule
from babelqueue.admin.workers import list_workers
from babelqueue.outbox import OutboxRelay, SqliteOutboxStore
from babelqueue.retries import RetryStore
from babelqueue.state.redis import RedisState
from babelqueue.state.sqlite import SqliteState
from babelqueue.transports.kafka import commit_metadata
from babelqueue.worker.monitoring.records import read_queues
from tests.support import wait_until
from tests.upgrade import redis_dump, write_released
from tests.upgrade.write_current import LIMITS, UNSETTLED, claims_at, django_site
from tests.upgrade.write_released import data_of

pytestmark = pytest.mark.usefixtures("patient_with_the_store")

FOLDERS = sorted(path.parent for path in write_released.FOLDER.parent.glob("*/facts.json"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request, tmp_path):
    """A copy, in which no record has expired and no row is leased, whatever the clock says."""
    folder = shutil.copytree(request.param, tmp_path / "files")
    for name in "state.db", "tasks.db":
        with closing(sqlite3.connect(folder / name)) as db, db:
            for table in "state", "claims":
                db.execute(f"UPDATE {table} SET expires_at = expires_at + ?", [time.time()])
    with closing(sqlite3.connect(folder / "django.db")) as db, db:
        db.execute("UPDATE babelqueue_pending SET due_at = 1")
    return folder


@pytest.fixture
def facts(folder):
    return json.loads((folder / "facts.json").read_text())


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    return request.param


@pytest.fixture
def url(request, store, folder, facts, monkeypatch):
    for kind in SqliteState, RedisState:
        monkeypatch.setattr(kind, "now", lambda self: facts[store]["at"])
    if store == "sqlite":
        return f"sqlite:///{folder}/state.db"
    redis_dump.restore(url := request.getfixturevalue("empty_redis"), folder / "redis.json")
    return url


@pytest.fixture
def app(url):
    with BabelQueue(url, queue="orders") as app:
        yield app


def test_operators_see_its_workers_counts_pauses_and_schedules(app):
    (worker,) = [each for each in list_workers(app) if each.version]
    assert (worker.queues, worker.concurrency, worker.is_alive) == (["orders"], 1, True)
    assert [(job.queue, job.urn) for job in worker.running] == [("orders", "urn:slow")]
    assert read_queues(app._store())["orders"].dead_letter_queue == "orders.dlq"
    for queue, span in ("orders", "hour"), (None, "day"):
        handled = {urn: it.handled for urn, it in read_history(app, queue, span).by_urn.items()}
        assert handled == {"urn:export": 1, "urn:charge": 1, "urn:member": 1}
    assert app.paused_queues() == {"mail"}
    (schedule,) = list_schedules(app)
    assert (schedule.name, schedule.cron, schedule.tz) == ("nightly", "30 2 * * *", "Europe/Berlin")
    sent = run_schedule(app, "nightly")
    with app.transport.admin.scan("orders") as scan:
        envelopes = [json.loads(each.body) for batch in scan for each in batch]
    assert {it["meta"]["id"]: it["data"] for it in envelopes}[sent] == {"kind": "sales"}


def test_its_batch_finishes_and_its_superseded_message_is_skipped(app, facts, store):
    batch = app.batch_handle(facts[store]["batch"])
    assert (batch.status().succeeded, batch.status().pending) == (1, 1)
    received = []
    for urn in "urn:member", "urn:reindex", "urn:then":
        app.register(urn, lambda data: received.append(data))
    app.run("later", max_messages=4, timeout=None)
    assert sorted(received, key=lambda data: data.get("n", 0)) == [{}, {"n": 2}, {"n": 3}]
    assert batch.status().succeeded == 2


def test_its_rate_limit_is_still_used_up(app):
    charged = []
    app.register("urn:charge", lambda data: charged.append(data), limits=LIMITS)
    app.publish("urn:charge", {}, queue="charges")
    wait_until(lambda: app.run("charges", burst=True, timeout=0.01) or app.stats("charges").delayed)
    assert not charged


def test_its_results_and_attempts_are_kept(app, url, facts, store):
    assert app.job_handle(facts[store]["job"]).result(timeout=30) == {"rows": 5}
    with claims_at(url) as claims, RetryStore(url) as retries:
        assert claims.result("charged", queue="first") == 7
        assert not claims.seen("charged", queue="second")
        record = retries.get("exhausted")
        assert (record.attempts, record.last_error) == (2, "division by zero")


def test_an_outbox_row_keeps_its_options(folder):
    with BabelQueue("memory://") as app, closing(sqlite3.connect(folder / "outbox.db")) as db:
        wait_until(lambda: OutboxRelay(app, SqliteOutboxStore(db)).drain().published)
        (stored,) = app.storage.messages("orders")
        assert (stored.headers, stored.priority) == ({"tenant": "acme"}, 3)
        with closing(app.transport.open("orders")) as consumer:
            (delivery,) = wait_until(lambda: consumer.reserve(1, 1))
        assert (delivery.key, json.loads(delivery.body)["data"]) == (b"k", data_of("saved"))


def test_djangos_pending_message_is_relayed_and_its_tasks_have_results(folder, facts):
    handled, results = django_site(folder, "read", 1, *facts["tasks"])
    assert handled == [[data_of("pending"), {"tenant": "acme"}]]
    assert results == [[[[3, 4]], {}, 7], [[], {"prices": [5, 6]}, 11]]


def test_a_kafka_commit_keeps_its_crashes_and_compressed_spans(facts):
    assert json.loads(facts["kafka"][1])["more"]
    assert commit_metadata.decode(*facts["kafka"]) == UNSETTLED
