"""The commands that need more than a queue's ready messages, on PostgreSQL."""

import sys
import time

import psycopg
import pytest

from babelqueue import BabelQueue
from babelqueue.retries import RetryStore, durable_retry
from tests.servers.base import free_port


@pytest.fixture
def url(server_url, queue, monkeypatch):
    """Every command uses a schema of this test's own, which does not exist yet."""
    url = f"{server_url('postgres')}?schema={queue}"
    monkeypatch.setenv("BABELQUEUE_URL", url)
    return url


def test_only_setup_and_publishing_create_the_schema(cli, url, queue):
    for command in ("size", "stats", "peek", "pop", "dead list", "maintain", "purge --yes"):
        assert "babelqueue setup" in cli.error(*command.split(), status=1)
    assert cli.json("health", status=1)["status"] == "unhealthy"
    for extra, outcome in ((["--dry-run"], "would create"), ([], "created"), ([], "exists")):
        (it,) = cli.json("setup", *extra)
        assert (it["kind"], it["name"], it["outcome"]) == ("schema", queue, outcome)


def test_the_printed_sql_needs_no_server_and_makes_a_working_queue(cli, url, server_url, queue):
    unreachable = f"postgresql://127.0.0.1:{free_port()}/shop?schema={queue}"
    script = cli.run("setup", "--sql", "--url", unreachable).stdout
    assert cli.json("setup", "--sql")["sql"] == script
    with psycopg.connect(server_url("postgres"), autocommit=True) as connection:
        connection.execute(script)
    assert cli.json("setup")[0]["outcome"] == "exists"
    message_id = cli.json("publish", "urn:x", "{}")["id"]
    assert cli.json("pop", "--ack")["id"] == message_id


def test_other_brokers_have_no_sql(cli):
    assert "--dry-run" in cli.error("setup", "--sql", "--url", "redis://127.0.0.1", status=2)


def test_messages_are_seen_in_every_state(cli, url):
    def publish(*options):
        return cli.json("publish", "urn:x", "{}", *options)["id"]

    ids = {
        "ready": publish("--id", "mine", "--dedupe-key", "k"),
        "in-flight": publish("--priority", "5"),
        "delayed": publish("--delay", "1h"),
        "expired": publish("--ttl", "0.001"),
    }
    time.sleep(0.01)
    assert publish("--dedupe-key", "k") == "mine"
    assert cli.json("pop")["id"] == ids["in-flight"]
    for state, message_id in ids.items():
        assert [it["id"] for it in cli.json("peek", "--state", state)] == [message_id]
        assert cli.json("inspect", message_id)["state"] == state.replace("-", "_")


def test_a_receipt_outlives_its_connection(cli, url):
    message_id = cli.json("publish", "urn:x", "{}")["id"]
    first = cli.json("pop")["receipt"]
    cli.run("release", first)
    again = cli.json("pop")
    assert again["id"] == message_id
    assert "settled already" in cli.error("ack", first, status=1)
    assert "RECEIPT" in cli.error("ack", "nonsense", status=2)
    cli.run("ack", again["receipt"])
    assert cli.json("size", "--state", "ready", "--state", "in-flight") == {"size": 0}


def test_stats_and_health_find_the_queues(cli, url):
    for name in ("emails", "orders"):
        cli.run("publish", "urn:x", "{}", "--queue", name)
    assert [(it["queue"], it["ready"]) for it in cli.json("stats")] == [
        ("emails", 1),
        ("orders", 1),
    ]
    assert cli.json("health")["status"] == "healthy"
    (mistyped,) = cli.json("health", "--queue", "ordres", status=3)["queues"]
    assert "mistyped" in mistyped["problems"][0]


def test_maintain_removes_dead_letters_and_retry_records(cli, url):
    cli.run("publish", "urn:x", "{}")
    cli.run("exec", "--burst", "--max-attempts", "1", "--", sys.executable, "-Sc", "1 / 0")
    with RetryStore(url) as store, BabelQueue(url) as app:
        with pytest.raises(Exception, match="used its 1 attempts"):
            durable_retry(key="k", store=store, max_attempts=1)(lambda: 1 / 0)()
        for keep, removed in (("1h", 0), ("0", 1)):
            done = cli.json("maintain", "--keep-dead", keep, "--keep-retries", keep, "--yes")
            assert (done["removed_dead"], done["removed_retries"]) == (removed, removed)
        assert (app.stats().dead, store.get("k")) == (0, None)


def test_backup_is_left_to_the_databases_own_tools(cli, url):
    cli.run("setup")
    assert "the database's tools" in cli.error("backup", "copy.db", status=2)


def test_an_outage_is_one_line_without_the_password(cli):
    url = f"postgres://user:hunter2@127.0.0.1:{free_port()}/shop"
    for command in ("stats", "setup", "publish urn:x {}"):
        assert "hunter2" not in cli.error(*command.split(), "--url", url, status=1)
