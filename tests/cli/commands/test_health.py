import json
import socket
import time
from contextlib import closing

import pytest

from babelqueue import BabelQueue
from babelqueue.redis_transport import RedisTransport
from babelqueue.transports.registry import transport_for
from tests.servers.redis_node import Node
from tests.support import wait_until


def problems(cli, *arguments, status):
    return "; ".join(cli.json("health", *arguments, status=status)["queues"][0]["problems"])


def test_scheduled_messages_are_no_backlog(cli, app):
    app.publish_many("urn:x", [{}] * 5, delay=3600)
    assert cli.json("health", "--max-ready", "0", "--max-age", "0")["status"] == "healthy"


@pytest.mark.parametrize(
    ("queue", "limit", "problem"),
    [
        ("default", "--max-ready", "1 ready"),
        ("default", "--max-age", "the oldest"),
        ("default.dlq", "--max-dead", "1 dead letter"),
    ],
)
def test_passing_a_limit_is_degraded(cli, app, queue, limit, problem):
    app.publish("urn:x", {}, queue=queue)
    assert problem in problems(cli, limit, "0", status=3)
    assert problems(cli, limit, "600", status=0) == ""


def test_a_name_that_the_file_does_not_know_is_not_healthy(cli, app):
    app.publish("urn:x", {}, queue="orders")
    assert "mistyped" in problems(cli, "--queue", "odrers", status=3)


def test_an_empty_queue_with_a_worker_is_healthy(cli, app):
    app.transport.pop("default", timeout=0)
    assert cli.json("health")["status"] == "healthy"


def test_a_stale_worker_is_degraded_and_with_messages_waiting_unhealthy(cli, app):
    with transport_for("sqlite://?retry_after=0.01") as brief, closing(brief.open("q")) as worker:
        worker.reserve(1, 0)
        wait_until(lambda: not app.storage.workers()[0].alive)
        assert "1 stale worker" in problems(cli, status=3)
        app.publish("urn:x", {}, queue="q")
        assert "1 stale worker" in problems(cli, status=1)


def test_a_missing_file_is_unhealthy_and_is_not_created(cli):
    assert "no queue file" in problems(cli, status=1)
    assert not list(cli.folder.iterdir())


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_broker_that_is_down_is_unhealthy(cli, scheme):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"{scheme}://ada:hunter2@127.0.0.1:{not_listening.getsockname()[1]}/0"
        shown = cli.run("health", "--url", url, status=1).output
    assert "unhealthy" in shown
    assert "hunter2" not in shown
    assert "set up" not in shown


def test_overdue_messages_are_shown_and_are_degraded(cli, redis_url, queue):
    chosen = "--url", redis_url, "--queue", queue
    assert "Overdue" not in cli.run("stats", *chosen).stdout
    with RedisTransport(redis_url, clock=lambda: time.time() - 600) as earlier:
        BabelQueue(transport=earlier).publish("urn:x", {}, queue=queue, delay=1)
    assert cli.json("stats", *chosen)[0]["overdue"] == 1
    shown = cli.run("stats", *chosen)
    assert "Overdue" in shown.stdout and "babelqueue reinject" in shown.stderr
    assert "1 overdue message" in problems(cli, *chosen, status=3)


def test_health_and_setup_name_the_brokers_risks_once(cli, tmp_path):
    with Node(tmp_path / "redis") as server:
        chosen = "--url", server.url, "--queue", "a", "--queue", "b"
        for command in ("health", "setup"):
            assert cli.run(command, *chosen).output.count("keeps nothing on disk") == 1
        report = cli.json("health", *chosen)
        assert report["status"] == "healthy" and "nothing on disk" in report["risks"][0]
        shown = cli.run("setup", *chosen, "--json")
        assert json.loads(shown.stdout) == [] and "nothing on disk" in shown.stderr
        server.client.config_set("appendonly", "yes")
        assert cli.json("health", *chosen)["risks"] == []
        assert "Warning" not in cli.run("setup", *chosen).output
