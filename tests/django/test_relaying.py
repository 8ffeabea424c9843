"""What a commit could not send, from one process to the worker in another."""

import json
import sqlite3
from contextlib import closing

import pytest

from babelqueue import BabelQueue, EnvelopeCodec

ORDER = """
import os
from django.db import transaction
from babelqueue.django import publish

with transaction.atomic():
    {before}
    publish("urn:plain", dict(sql="SELECT 7"))
"""
RUN = "from shop.babelqueue_handlers import get_app; app = get_app()"


def order(project, before="pass", status=0):
    return project.manage("shell", "-c", ORDER.format(before=before), status=status)


def test_a_worker_relays_for_a_process_that_died_after_its_commit(project, postgres):
    order(project, "transaction.on_commit(lambda: os._exit(9))", status=9)
    assert project.manage("babelqueue_worker", "--burst").count("result 7") == 1


def test_a_worker_relays_from_a_database_whose_autocommit_is_off(project, postgres):
    project.settings["DATABASES"]["default"]["AUTOCOMMIT"] = False
    script = ORDER.format(before="import babelqueue.django.pending as p; p.LEASE = 0.01")
    project.manage("shell", "-c", script + "transaction.commit()")
    assert project.manage("babelqueue_worker", "--burst").count("result 7") == 1


def test_the_command_line_worker_relays_what_met_an_outage(project):
    project.settings["BABELQUEUE"]["broker_url"] = f"sqlite:///{project.folder}/later/queue.db"
    assert "a worker will relay" in order(project)
    (project.folder / "later").mkdir()
    (project.folder / "jobs.py").write_text(RUN)
    output = project.python("-m", "babelqueue", "worker", "jobs:app", "--burst")
    assert output.count("result 7") == 1


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_missing_table_gets_an_error_that_says_to_migrate(project, request, database):
    if database == "postgres":
        request.getfixturevalue("postgres")
    project.manage("migrate", "babelqueue", "zero")
    for output in (order(project, status=1), project.manage("babelqueue_worker", "--burst")):
        assert "is missing from the database 'default'; run `manage.py migrate`" in output


def test_a_worker_relays_the_rows_of_the_optional_outbox_app(project):
    project.settings["INSTALLED_APPS"].append("babelqueue.django.outbox")
    project.manage("migrate")
    body = json.dumps(EnvelopeCodec.make("urn:plain", {"sql": "SELECT 7"}, queue="orders"))
    with closing(sqlite3.connect(project.folder / "default.db")) as db, db:
        db.execute(
            "INSERT INTO babelqueue_outbox (queue, body, attempts, last_error, holder, due_at)"
            " VALUES ('orders', ?, 0, '', '', 0)",
            [body],
        )
    assert project.manage("babelqueue_worker", "--burst").count("result 7") == 1
    with BabelQueue(project.url, queue="orders") as app:
        assert app.stats().ready == 0
