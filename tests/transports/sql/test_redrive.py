import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from babelqueue import BabelQueue, Reject
from babelqueue.cli import main
from babelqueue.exceptions import DuplicateIdError
from babelqueue.redrive import redrive

URN = "urn:test:job"
NAMES = [{"id": "7:märz"}, {"dedupe_key": "7:märz"}]


def reject(data):
    raise Reject("no")


def kill_all(url, queue="default"):
    with BabelQueue(url, queue=queue) as worker:
        worker.register(URN, reject)
        worker.run(burst=True, timeout=0)


def command(url, *arguments):
    return CliRunner().invoke(main, ["dead", "redrive", "--all", "--url", url, *arguments])


@pytest.mark.parametrize("by_command", [False, True])
def test_a_redrive_keeps_priority_id_key_and_dedupe_key(app, url, by_command):
    own_id = "0b0e3c52-8f0a-4c57-9c1d-3f1f6a0d9e11"
    app.publish(URN, {}, priority=9, id=own_id, key="k", dedupe_key="once")
    for _ in range(2):
        kill_all(url)
        app.publish(URN, {}, priority=8)
        if by_command:
            assert command(url).exit_code == 0
        else:
            redrive(app.transport, "default.dlq")
    assert app.publish(URN, {}, dedupe_key="once") == own_id
    with pytest.raises(DuplicateIdError):
        app.publish(URN, {}, id=own_id)
    first = app.transport.pop("default", 0)
    assert (own_id in first.body, first.handle.delivery.key) == (True, b"k")
    assert [message.priority for message in app.storage.messages("default", "ready")] == [8, 8]


@pytest.mark.parametrize("name", NAMES)
def test_a_dead_letter_waits_while_another_message_has_its_name(app, url, name):
    for number in range(2):
        app.publish(URN, {"number": number}, **name)
        kill_all(url)
    app.publish(URN, {})
    kill_all(url)
    done = command(url)
    assert (done.exit_code, app.stats().ready, app.stats().dead) == (1, 2, 1)
    assert "Left 1: its queue already has a message with its id or dedupe_key" in done.stdout
    app.transport.ack(app.transport.pop("default", 0))
    assert redrive(app.transport, "default.dlq").redriven == 1


def test_names_survive_a_second_death_in_the_dead_letter_queue(app, url):
    app.publish(URN, {}, id="march", dedupe_key="once")
    kill_all(url)
    kill_all(url, "default.dlq")
    redrive(app.transport, "default.dlq.dlq", to_queue="default")
    assert app.publish(URN, {}, dedupe_key="once") == "march"


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_dead_letters_that_were_stored_without_their_own_id_get_it_back(app, url, path):
    for _ in range(2):
        app.publish(URN, {}, id="march", priority=9)
        kill_all(url)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE messages SET own_id = NULL")
    assert redrive(app.transport, "default.dlq").redriven == 2
    assert [message.priority for message in app.storage.messages("default")] == [9, 9]
    with pytest.raises(DuplicateIdError):
        app.publish(URN, {}, id="march")
