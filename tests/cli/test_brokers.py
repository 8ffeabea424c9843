"""The commands on each broker."""

import sys
import threading
import time

import pytest

from babelqueue import BabelQueue, Reject
from tests.support import FRAGILE_DATA, wait_until

pytestmark = pytest.mark.usefixtures("patient_with_the_store")

TIERS = "retry_tiers_ms=200,60000"


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"


@pytest.mark.parametrize("server", ["rabbitmq", "kafka", "sqs"])
def test_setup_creates_only_what_is_missing(cli, server_url, queue, server):
    def outcomes(*extra):
        done = cli.run("setup", "--url", server_url(server), "--queue", queue, *extra)
        return {line.split()[0] for line in done.stdout.splitlines() if queue in line}

    assert outcomes("--dry-run") == {"would"}
    assert outcomes() == {"created"}
    assert outcomes() == {"exists"}


def test_setup_says_when_there_is_nothing_to_do(shell, redis_url):
    assert "needs no set-up" in shell.run("setup", "--url", redis_url).stdout


def test_setup_creates_the_file_of_the_embedded_queue(cli, tmp_path):
    def outcome(*extra):
        (file,) = cli.json("setup", "--url", f"sqlite:///{tmp_path}/new.db", *extra)
        return file["outcome"]

    assert [outcome("--dry-run"), outcome(), outcome()] == ["would create", "created", "exists"]


def test_reinject_moves_due_redis_messages_until_it_is_stopped(shell, redis_url, queue):
    import redis

    with BabelQueue(redis_url, queue=queue) as app, redis.from_url(redis_url) as client:
        message_id = app.publish("urn:x", {}, delay=0.2)
        process = shell.start("reinject", "--url", redis_url, "--queue", queue)
        assert message_id.encode() in wait_until(lambda: client.lpop(queue))
    process.terminate()
    assert process.wait(30) == 0


def test_reinject_serves_kafkas_tiers_until_it_is_stopped(shell, server_url, queue):
    url = with_option(
        server_url("kafka"), f"{TIERS}&group_id={queue}&reinjector_group_id={queue}-back"
    )
    shell.run("setup", "--url", url, "--queue", queue)
    with BabelQueue(url, queue=queue) as app:
        message_id = app.publish("urn:x", {}, delay=0.1)
        process = shell.start("reinject", "--url", url, "--queue", queue)
        assert message_id in app.transport.pop(queue, 60).body
    process.terminate()
    assert process.wait(30) == 0


def test_reinject_refuses_a_broker_that_holds_its_own_delays(shell):
    assert "only Kafka and Redis" in shell.error("reinject", status=2)


@pytest.fixture
def choose(server_url, queue, monkeypatch):
    """Points every command at a queue of this test's own."""

    def choose(server):
        url = server_url("redis" if server == "laravel" else server)
        option = {"laravel": "laravel=1", "kafka": f"group_id={queue}"}.get(server)
        monkeypatch.setenv("BABELQUEUE_URL", with_option(url, option) if option else url)
        monkeypatch.setenv("BABELQUEUE_QUEUE", queue)

    return choose


@pytest.mark.parametrize("server", ["postgres", "redis", "laravel", "rabbitmq", "kafka", "sqs"])
def test_a_failure_is_found_and_put_right(cli, choose, queue, server):
    choose(server)
    cli.run("setup")
    message_id = cli.json("publish", "urn:x", '{"n": 1}')["id"]
    assert cli.json("size") == {"size": 1}
    assert [it["id"] for it in cli.json("peek", "--limit", "1", "--use-attempts")] == [message_id]

    with BabelQueue(queue=queue, max_attempts=1) as app:
        app.register("urn:x", lambda data: sys.exit("no stock"))
        assert app.run(max_messages=1, timeout=30) == 1
    assert cli.json("health", status=3)["queues"][0]["problems"] == ["1 dead letter (limit 0)"]
    assert cli.json("inspect", message_id)["state"] == "dead"
    assert "no stock" in cli.json("dead", "summary")[0]["error"]

    assert cli.json("dead", "redrive", message_id)["messages"] == 1
    assert cli.json("pop", "--ack", "--wait", "30")["id"] == message_id
    cli.run("publish", "urn:x", "{}")
    assert cli.json("purge", "--yes")["messages"] == 1
    (stats,) = cli.json("stats")
    assert (stats["ready"], stats["dead"]) == (0, 0)


@pytest.mark.parametrize("server", ["postgres", "redis", "laravel", "rabbitmq", "kafka", "sqs"])
def test_an_operator_sees_and_steers_a_worker(
    cli, choose, queue, server, monkeypatch, quick_heartbeats
):
    def own(rows):
        return next(it for it in rows if it["queue"] == queue)

    def reject(data):
        gate.wait(60)
        raise Reject("no stock")

    choose(server)
    cli.run("setup")
    state = "--state", f"sqlite:///{cli.folder}/state.db"
    gate, message_id = (
        threading.Event(),
        cli.json("publish", "urn:x", "{}", "--track", *state)["id"],
    )
    with BabelQueue(queue=queue, state=state[1]) as app:
        app.register("urn:x", reject, track=True)
        thread = threading.Thread(target=app.run, daemon=True)
        thread.start()
        try:
            (worker,) = wait_until(
                lambda: [it for it in cli.json("workers", *state) if it["running"]], 60
            )
            assert (worker["queues"], worker["running"][0]["id"]) == ([queue], message_id)
        finally:
            gate.set()
            app.stop()
            thread.join(60)
    assert cli.json("job", "show", message_id, *state)["state"] == "failed"
    cli.run("dead", "redrive", message_id, *state)
    assert cli.json("job", "show", message_id, *state)["state"] == "queued"
    assert "1 ready and no worker" in cli.run("health", *state, status=3).stdout
    cli.run("pause", *state)
    assert own(cli.json("health", *state)["queues"])["paused"]

    monkeypatch.delenv("BABELQUEUE_QUEUE")
    if server in ("rabbitmq", "kafka", "sqs"):  # The others would list every test's queues.
        listed = own(cli.json("queues", *state))
        assert (listed["paused"], listed["workers"], listed["failed"]) == (True, 0, 1)
        assert own(cli.json("stats", *state))["ready"] == 1
        asked = own(cli.json("health", "--max-age", "1h", *state, status=3)["queues"])
        assert "cannot be checked" in asked["problems"][0]


def test_without_a_store_rabbitmq_says_what_it_cannot_know(cli, choose):
    choose("rabbitmq")
    for command in ("workers", "pause", "resume", "job show x", "job cancel x"):
        assert "--state" in cli.error(*command.split(), status=2)
    assert "cannot list its queues" in cli.run("queues").stderr
    assert cli.json("queues")[0]["handled"] is None


def test_a_queue_that_was_deleted_after_its_workers_is_not_checked(cli, choose, queue, monkeypatch):
    choose("rabbitmq")
    cli.run("setup")
    monkeypatch.setenv("BABELQUEUE_STATE_URL", f"sqlite:///{cli.folder}/state.db")
    monkeypatch.delenv("BABELQUEUE_QUEUE")
    with BabelQueue("memory://") as app:
        app.register("urn:x", print)
        app.run([queue, f"{queue}-gone"], max_messages=0)
    assert [it["queue"] for it in cli.json("health")["queues"]] == [queue]


@pytest.mark.parametrize("server", ["rabbitmq", "kafka", "sqs"])
def test_a_mistyped_queue_is_unhealthy_and_is_not_created(cli, choose, server):
    choose(server)
    for command in ("size", "peek --use-attempts", "pop --ack", "dead list"):
        assert "has no queue" in cli.error(*command.split(), status=1)
    assert "has no queue" in cli.json("health", status=1)["queues"][0]["problems"][0]


@pytest.mark.parametrize("server", ["rabbitmq", "kafka"])
def test_pop_takes_nothing_where_it_has_no_receipt_to_give(cli, choose, server):
    choose(server)
    cli.run("setup")
    cli.run("publish", "urn:x", "{}")
    assert "pop --ack" in cli.error("pop", status=2)
    assert cli.json("size") == {"size": 1}


@pytest.mark.parametrize("server", ["redis", "laravel"])
def test_a_redis_receipt_is_short_and_outlives_its_connection(cli, choose, server):
    choose(server)
    padding = "x" * 200_000
    body = f'{{"job":"urn:x","attempts":9,"data":{FRAGILE_DATA.decode()},"pad":"{padding}"}}'
    cli.run("publish", "--raw", body)
    receipt = cli.json("pop")["receipt"]
    assert len(receipt) < 80
    cli.run("release", receipt)
    assert "settled already" in cli.error("ack", receipt, status=1)
    again = cli.json("pop")
    assert again["body"] == body
    assert "RECEIPT" in cli.error("ack", "nonsense", status=2)
    cli.run("ack", again["receipt"])
    assert cli.json("size", "--state", "ready", "--state", "in-flight") == {"size": 0}


def test_pop_passes_over_a_message_whose_ttl_has_ended(cli, choose):
    choose("redis")
    cli.run("publish", "urn:x", "{}", "--ttl", "0.001")
    time.sleep(0.01)
    fresh = cli.json("publish", "urn:x", "{}", "--ttl", "1h", "--priority", "0")["id"]
    assert cli.json("pop", "--ack")["id"] == fresh
    assert cli.json("size", "--state", "ready", "--state", "in-flight") == {"size": 0}


def test_looking_uses_no_attempt_on_sqs_unless_told_to(cli, choose, queue):
    choose("sqs")
    cli.run("setup")
    message_id = cli.json("publish", "urn:x", "{}")["id"]
    assert "--use-attempts" in cli.error("peek", status=2)
    assert "--use-attempts" in cli.error("inspect", message_id, status=1)
    with BabelQueue(queue=queue) as app, app.receive(timeout=30) as message:
        assert message.attempts == 0


def test_an_sqs_receipt_outlives_its_connection(cli, choose):
    choose("sqs")
    cli.run("setup")
    message_id = cli.json("publish", "urn:x", "{}")["id"]
    first = cli.json("pop")["receipt"]
    cli.run("release", first)
    again = cli.json("pop")
    assert again["id"] == message_id
    assert "settled already" in cli.error("ack", first, status=1)
    assert "RECEIPT" in cli.error("ack", "nonsense", status=2)
    expired = "1:2:" + again["receipt"].split(":", 2)[2]
    assert "its lease expired" in cli.error("ack", expired, status=1)
    assert cli.json("size", "--state", "in-flight") == {"size": 1}
    cli.run("ack", again["receipt"])
    assert "settled already" in cli.error("ack", again["receipt"], status=1)
    assert cli.json("size", "--state", "ready", "--state", "in-flight") == {"size": 0}


def test_what_a_broker_cannot_do_is_said_plainly(cli, choose):
    choose("redis")
    for command in ("maintain", "backup copy.db"):
        assert "kept in a database, not Redis" in cli.error(*command.split(), status=2)
    assert "mistyped" in cli.json("health")["queues"][0]["unchecked"][0]
    choose("rabbitmq")
    cli.run("setup")
    assert "RabbitMQ cannot count" in cli.error("size", "--state", "delayed", status=2)
