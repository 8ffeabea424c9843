import re
import shutil
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from tests.support import wait_until

SESSIONS = "FROM pg_stat_activity WHERE application_name = %s"
OWN_SESSION = {"sql": "SELECT pg_backend_pid()"}


@pytest.fixture
def app(project):
    with BabelQueue(project.url, queue="orders") as app:
        yield app


@pytest.fixture
def start_worker(project):
    workers = []

    def start(*arguments):
        workers.append(project.start("babelqueue_worker", *arguments))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        worker.communicate()


def next_result(worker):
    line = worker.stdout.readline()
    assert line.startswith("result"), line
    return line


def test_publishing_and_testing_under_djangos_own_runner(project, postgres, queue):
    project.has_async_handler = True
    project.settings["DATABASES"]["default"]["TEST"] = {"NAME": queue}
    project.settings["DATABASES"]["other"]["TEST"] = {"NAME": str(project.folder / "test.db")}
    modules = list(Path(__file__).parent.glob("in_project*.py"))
    count = sum(
        Path(shutil.copy(m, project.folder)).read_text().count("def test_") for m in modules
    )
    assert f"Ran {count} tests" in project.manage("test", *(module.stem for module in modules))


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"max_atempts": 5}, "no option 'max_atempts'.*max_attempts"),
        ({"on_unknown_urn": "dead-letter"}, "BABELQUEUE is wrong: on_unknown_urn"),
        ("memory://", "must be a dict"),
    ],
)
def test_a_wrong_setting_stops_django_from_starting(project, setting, complaint):
    project.settings["BABELQUEUE"] = setting
    assert re.search(complaint, project.manage("check", status=1))


def test_the_worker_finds_handlers_and_takes_several_queues(project, app):
    app.publish("urn:plain", {"sql": "SELECT 1"}, queue="a")
    app.publish("urn:plain", {"sql": "SELECT 2"}, queue="b")
    output = project.manage("babelqueue_worker", "--queue=a", "--queue=b", "--burst")
    assert sorted(output.splitlines()) == ["Processed 2 message(s).", "result 1", "result 2"]


def test_a_wrong_argument_is_one_line(project):
    (line,) = project.manage("babelqueue_worker", "--concurrency=0", status=1).splitlines()
    assert "concurrency" in line


@pytest.mark.parametrize("beside_async", [False, True])
def test_a_connection_is_kept_until_it_dies_which_fails_no_message(
    project, postgres, app, queue, start_worker, beside_async
):
    project.has_async_handler = beside_async
    app.publish_many("urn:plain", [OWN_SESSION] * 2)
    worker = start_worker()
    first = next_result(worker)
    assert next_result(worker) == first
    postgres.execute(f"SELECT pg_terminate_backend(pid, 20000) {SESSIONS}", [queue])
    app.publish("urn:plain", OWN_SESSION)
    assert next_result(worker) != first
    worker.terminate()
    assert (worker.wait(30), app.stats().dead) == (0, 0)


@pytest.mark.parametrize("urn", ["urn:plain", "urn:async"])
def test_an_idle_worker_holds_no_expired_connection(
    project, postgres, app, queue, start_worker, urn
):
    project.has_async_handler = urn == "urn:async"
    project.settings["DATABASES"]["default"]["CONN_MAX_AGE"] = 0
    app.publish_many(urn, [{"sql": "SELECT 1 / 0"}, OWN_SESSION, OWN_SESSION])
    worker = start_worker("--concurrency=2")
    wait_until(lambda: (stats := app.stats()).dead == 1 and not stats.ready + stats.in_flight)
    wait_until(lambda: not postgres.execute(f"SELECT 1 {SESSIONS}", [queue]).fetchall())
    assert worker.poll() is None


READS_THEN_PUBLISHES = """
import sqlite3
from django.db import connections, transaction
from babelqueue.django import get_app, publish

with transaction.atomic(ALIAS):
    connections[ALIAS].cursor().execute("SELECT count(*) FROM babelqueue_pending")
    writer = sqlite3.connect("default.db")
    writer.execute("BEGIN IMMEDIATE")
    publish("urn:x", {})
    writer.rollback()
    assert get_app().stats().ready == 0
assert get_app().stats().ready == 1
"""


@pytest.mark.parametrize("alias", ["default", "other"], ids=["locked", "read-only"])
def test_a_transaction_that_cannot_take_the_row_still_publishes_at_its_commit(project, alias):
    project.settings["DATABASES"]["other"]["NAME"] = f"file:{project.folder}/default.db?mode=ro"
    project.manage("migrate")
    project.manage("shell", "-c", f"ALIAS = {alias!r}{READS_THEN_PUBLISHES}")
