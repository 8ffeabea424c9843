"""`babelqueue worker` with processes, timeouts, probes and metrics."""

import json
import os
import re
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from tests.servers.base import free_port
from tests.servers.proxy import Proxy
from tests.support import wait_until

SHOP = """
import os, time
from pathlib import Path
from babelqueue import BabelQueue

app = BabelQueue(max_attempts=2, retry_backoff=0)
kept = []

def note(name):
    with open(name, "a") as journal:
        print(os.getpid(), file=journal)

note("started")

@app.handler("urn:job")
def job(data):
    kept.append(b"x" * data.get("leak", 0))
    note("began")
    while data.get("wait") and not Path("gate").exists():
        time.sleep(0.01)
    note("handled")

@app.handler("urn:stuck", timeout=0.1)
def stuck(data):
    time.sleep(600)
"""


@pytest.fixture
def app(shell, broker):
    (shell.folder / "shop.py").write_text(SHOP)
    return BabelQueue(transport=broker)


def pids(shell, name):
    journal = shell.folder / name
    return [int(pid) for pid in journal.read_text().split()] if journal.exists() else []


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""
    except OSError:
        return None, ""


def test_a_process_that_dies_is_replaced(shell, app):
    supervisor = shell.start("worker", "shop:app", "--processes", "2")
    wait_until(lambda: len(pids(shell, "started")) == 2)
    os.kill(pids(shell, "started")[0], signal.SIGKILL)
    wait_until(lambda: len(pids(shell, "started")) == 3)
    supervisor.terminate()
    assert "process 1 ended with signal 9" in supervisor.communicate(timeout=30)[1]
    assert supervisor.returncode == 0


@pytest.mark.parametrize("how", ["terminated", "killed", "all terminated"])
def test_running_handlers_finish_and_no_orphan_is_left(shell, app, how):
    app.publish("urn:job", {"wait": True})
    supervisor = shell.start("worker", "shop:app", "--processes", "1")
    [child] = wait_until(lambda: pids(shell, "began"))
    supervisor.send_signal(signal.SIGKILL if how == "killed" else signal.SIGTERM)
    if how == "all terminated":
        os.kill(child, signal.SIGTERM)
    (shell.folder / "gate").touch()
    wait_until(lambda: not is_running(child))
    assert (pids(shell, "handled"), app.stats().in_flight) == ([child], 0)
    assert supervisor.wait(30) == (-signal.SIGKILL if how == "killed" else 0)


def test_a_process_is_replaced_after_so_many_messages(shell, app):
    app.publish_many("urn:job", [{}] * 5)
    shell.run("worker", "shop:app", "--max-messages", "2", "--burst")
    first, second, third = pids(shell, "started")
    assert pids(shell, "handled") == [first, first, second, second, third]


def test_a_process_is_replaced_when_it_outgrows_its_memory(shell, app):
    app.publish("urn:job", {"leak": 150_000_000})
    shell.start("worker", "shop:app", "--max-memory", "140")
    wait_until(lambda: len(pids(shell, "started")) == 2)
    assert len(pids(shell, "handled")) == 1
    assert "raise --max-memory" in shell.error("worker", "shop:app", "--max-memory", "1", status=2)


def test_a_broken_app_is_reported_once(shell):
    assert "no module 'shop'" in shell.error("worker", "shop:app", "--processes", "4", status=2)


@pytest.mark.parametrize("concurrency", ["1", "2"])
def test_a_stuck_handler_fails_its_message_and_a_lone_worker(shell, app, concurrency):
    message_id = app.publish("urn:stuck", {})
    shell.run("worker", "shop:app", "--concurrency", concurrency, status=1)
    message = app.storage.inspect("default", message_id)
    assert (message.state, message.attempts) == ("ready", 1)
    assert "timeout of 0.1 s" in message.last_error


def test_a_stuck_handler_gets_its_process_replaced(shell, app):
    app.publish("urn:stuck", {})
    app.publish("urn:job", {})
    shell.run("worker", "shop:app", "--processes", "1", "--burst")
    assert (len(pids(shell, "handled")), app.stats().dead) == (1, 1)


def test_the_log_can_be_json_and_starts_with_a_summary(shell, app):
    message_id = app.publish("urn:unknown", {})
    done = shell.run("worker", "shop:app", "--burst", "--log-format", "json")
    first, *_, last = map(json.loads, done.stderr.splitlines())
    assert first["message"] == (
        "consuming 'default' from sqlite://, 1 at a time; handling urn:job, urn:stuck"
    )
    assert (last["level"], last["message_id"], last["urn"]) == ("ERROR", message_id, "urn:unknown")


def test_metrics_cover_every_process(shell, app):
    port = free_port()
    app.publish_many("urn:job", [{"wait": True}] * 2)
    shell.start("worker", "shop:app", "--processes", "2", "--http-port", str(port))
    wait_until(lambda: len(set(pids(shell, "began"))) == 2)
    consumed = r'^messaging_client_consumed_messages_total\{.*process="(\d)".*\} 1\.0$'
    wait_until(lambda: sorted(re.findall(consumed, get(port, "/metrics")[1], re.M)) == ["1", "2"])
    assert (get(port, "/live")[0], get(port, "/ready")[0], get(port, "/")[0]) == (200, 200, 404)
    (shell.folder / "gate").touch()


def test_an_outage_fails_readiness_and_not_liveness(shell, app, redis_url):
    port = free_port()
    with Proxy(redis_url) as proxy:
        shell.env["BABELQUEUE_URL"] = proxy.url
        shell.start("worker", "shop:app", "--queue", shell.folder.name, "--http-port", str(port))
        wait_until(lambda: get(port, "/ready")[0] == 200)
    wait_until(lambda: get(port, "/ready")[0] == 503)
    assert get(port, "/live")[0] == 200


def test_a_supervised_burst_gives_up_on_a_broker_that_is_down(shell, app):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{not_listening.getsockname()[1]}/0"
        shell.run("worker", "shop:app", "--url", url, "--burst", "--processes", "1", status=1)
    assert len(pids(shell, "started")) == 1


def test_an_app_with_no_handlers_is_not_started_again_and_again(shell):
    (shell.folder / "empty.py").write_text("from babelqueue import BabelQueue\napp = BabelQueue()")
    done = shell.run("worker", "empty:app", "--processes", "2", status=2)
    assert "no handlers" in done.stderr


LIFESPAN = """
def lifespan():
    note("entered")
    if len(Path("entered").read_text().split()) > WORKS_FOR:
        time.sleep(0.05)
        raise ValueError("no database")
    yield
    note("left")

app.lifespan = lifespan
"""


def with_lifespan(shell, works_for):
    (shell.folder / "shop.py").write_text(SHOP + LIFESPAN.replace("WORKS_FOR", str(works_for)))


def test_each_process_enters_and_leaves_the_lifespan_once(shell, app):
    with_lifespan(shell, works_for=2)
    shell.run("worker", "shop:app", "--processes=2", "--burst")
    assert sorted(pids(shell, "entered")) == sorted(pids(shell, "left"))
    assert sorted(pids(shell, "entered")) == sorted(pids(shell, "started"))
    assert len(set(pids(shell, "entered"))) == 2


def test_a_lifespan_that_fails_at_the_start_fails_once_and_takes_no_message(shell, app):
    with_lifespan(shell, works_for=0)
    app.publish("urn:job", {})
    assert "no database" in shell.run("worker", "shop:app", "--processes=3", status=1).stderr
    assert (len(pids(shell, "entered")), app.stats().ready) == (1, 1)


def test_a_burst_ends_if_a_replacements_lifespan_fails(shell, app):
    with_lifespan(shell, works_for=1)
    app.publish_many("urn:job", [{}] * 2)
    shell.run("worker", "shop:app", "--max-messages=1", "--burst", status=1)
    assert (len(pids(shell, "entered")), app.stats().ready) == (2, 1)
