import socket
import threading

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("patient_with_the_store")


def test_queues_and_workers_show_producers_text_as_text(cli, app, quick_heartbeats):
    gate, urn = threading.Event(), "urn:\x1b[2J[bold]x"
    app.register(urn, lambda data: gate.wait(30))
    app.publish(urn, {})
    thread = threading.Thread(target=app.run, kwargs={"max_messages": 1})
    thread.start()
    wait_until(lambda: [it for it in cli.json("workers") if it["running"]])
    shown = cli.run("workers").stdout
    gate.set()
    thread.join()
    assert "alive" in shown and "1/1" in shown and r"urn:\x1b[2J[bold]x" in shown
    assert r"urn:\x1b[2J[bold]x" in cli.run("queues", "--by-urn").stdout
    assert cli.run("workers").stdout == "No workers\n"


def test_pause_and_resume_say_what_changed(cli, app):
    paused = cli.run("pause", "--queue", "odrers")
    assert paused.stdout == "Paused odrers\n" and "check the name" in paused.stderr
    assert "already paused" in cli.run("pause", "--queue", "odrers").stdout
    assert "Paused: odrers" in cli.run("stats").stderr
    assert "it is paused" in cli.run("health").stdout
    assert cli.run("resume", "--queue", "odrers").stdout == "Resumed odrers\n"
    assert "not paused" in cli.run("resume", "--queue", "odrers").stdout
    assert app.paused_queues() == set()


def test_a_retired_queue_can_be_forgotten(cli, app):
    app.register("urn:x", print)
    app.run("old", max_messages=0)
    assert [it["queue"] for it in cli.json("queues")] == ["old"]
    cli.run("queues", "--forget", "old")
    assert [it["queue"] for it in cli.json("queues")] == ["default"]
    assert "no worker has reported" in cli.error("queues", "--forget", "old", status=1)


@pytest.mark.parametrize("url", ["sqlite:///typo.db", "memory://"])
def test_a_mistyped_state_store_is_an_error_and_is_not_created(cli, app, url):
    assert "--state" in cli.error("pause", "--state", url, status=1)
    assert not (cli.folder / "typo.db").exists()


def test_queues_says_why_it_cannot_read_the_state_store(cli, app):
    app.publish("urn:x", {})
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{not_listening.getsockname()[1]}"
        assert "in Redis (ConnectionError)" in cli.run("queues", "--state", url).stderr


def test_the_state_store_can_be_kept_in_the_config_file(cli):
    cli.run("config", "set", "state_url", "redis://ada:hunter2@127.0.0.1/0")
    shown = cli.json("config", "show")["state_url"]
    assert shown == {"value": "redis://***@127.0.0.1/0", "source": "file"}
    assert "state store" in cli.error("config", "set", "state_url", "amqp://127.0.0.1", status=2)
