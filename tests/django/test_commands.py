"""`manage.py babelqueue`, and the options that `babelqueue_worker` shares with `worker`."""

import json

import pytest

from babelqueue import BabelQueue

ONE = {"sql": "SELECT 1"}
LIFESPAN = """
import os

def pools():
    print("entered", os.getpid(), flush=True)
    yield
"""
ISOLATED = """
from django.core.management import call_command
from babelqueue.django import get_app
from babelqueue.testing import isolate

with isolate(get_app()):
    call_command("babelqueue", "publish", "urn:plain", "{}")
"""
CALLS = """
import io
from django.core.management import CommandError, call_command

call_command("babelqueue", "publish", "urn:plain", '{"sql": "SELECT 1"}')
call_command("babelqueue_worker", max_messages=0)
call_command("babelqueue_worker", queue="orders", max_messages=5, timeout=0.1, concurrency=2)
try:
    call_command("babelqueue_worker", processes=2)
except CommandError as error:
    print(error)
"""


@pytest.fixture
def app(project):
    with BabelQueue(project.url, queue="orders") as app:
        yield app


def test_commands_take_the_projects_settings_over_the_environment(project, app, monkeypatch):
    monkeypatch.setenv("BABELQUEUE_URL", "sqlite:///unused.db")
    project.settings["BABELQUEUE"]["dead_letter_suffix"] = ".failed"
    app.publish("urn:plain", ONE)
    app.publish("urn:plain", ONE, queue="orders.failed")
    (stats,) = json.loads(project.manage("babelqueue", "stats", "--json", "--settings=settings"))
    assert (stats["queue"], stats["ready"], stats["dead"]) == ("orders", 1, 1)
    assert "other.sqlite" in project.manage(
        "babelqueue", "size", "--url=sqlite:///other.sqlite", status=1
    )


def test_health_covers_queues_that_the_projects_handlers_do_not_name(project, app):
    app.publish("urn:plain", ONE)
    app.publish("urn:plain", ONE, queue="reports.dlq")
    report = json.loads(project.manage("babelqueue", "health", "--json", status=3))
    statuses = {each["queue"]: each["status"] for each in report["queues"]}
    assert statuses == {"orders": "healthy", "reports": "degraded"}


def test_a_command_does_not_reach_the_real_broker_from_an_isolated_test(project, app):
    assert "would use the real broker" in project.manage("shell", "-c", ISOLATED, status=1)
    assert app.stats().ready == 0


def test_a_program_can_call_them(project):
    lines = project.manage("shell", "-c", CALLS).splitlines()
    assert lines[-4:-1] == ["Processed 0 message(s).", "result 1", "Processed 1 message(s)."]
    assert "only on the command line" in lines[-1]


def test_under_processes_each_enters_the_lifespan_and_is_replaced_after_max_messages(project, app):
    (project.folder / "shop/lifespan.py").write_text(LIFESPAN)
    project.settings["BABELQUEUE"]["lifespan"] = "shop.lifespan.pools"
    app.publish_many("urn:plain", [ONE] * 3)
    options = "--processes=1", "--max-messages=2", "--burst", "--timeout=0.1", "--log-format=json"
    lines = project.manage("babelqueue_worker", *options).splitlines()
    printed = [line for line in lines if not line.startswith("{")]
    assert " ".join(line.split()[0] for line in printed) == "entered result result entered result"
    assert printed[0] != printed[3]
    assert "consuming 'orders'" in json.loads(lines[0])["message"]


def test_a_lifespan_that_cannot_be_imported_stops_django_from_starting(project):
    project.settings["BABELQUEUE"]["lifespan"] = "shop.pools"
    assert "lifespan 'shop.pools' is wrong" in project.manage("check", status=1)


def test_url_gives_a_project_its_broker_unless_it_names_one(project, app):
    app.publish("urn:plain", ONE)
    error = project.manage("babelqueue_worker", "--url=sqlite:///other.sqlite", status=1)
    assert "names its own broker" in error
    del project.settings["BABELQUEUE"]["broker_url"]
    output = project.manage("babelqueue_worker", f"--url={project.url}", "--max-messages=1")
    assert output.splitlines() == ["result 1", "Processed 1 message(s)."]
