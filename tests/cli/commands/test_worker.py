import json
import signal
import socket

import pytest

from babelqueue import BabelQueue
from tests.support import wait_until

SHOP = """
import threading
from pathlib import Path

from babelqueue import BabelQueue

app = BabelQueue(queue="orders", max_attempts=1)
three_at_once = threading.Barrier(3, timeout=30)

app.register("urn:echo", lambda data: print(data["text"]))
app.register("urn:touch", lambda data: Path(data["text"]).touch())
app.register("urn:meet", lambda data: print(three_at_once.wait(), end=""))

@app.handler("urn:fail")
def fail(data):
    raise ValueError(data["text"])
"""


@pytest.fixture
def send(shell, broker):
    (shell.folder / "shop.py").write_text(SHOP)

    def send(urn, text="", queue="orders"):
        broker.publish(queue, json.dumps({"job": urn, "data": {"text": text}}))

    return send


def test_a_burst_empties_the_apps_queue_and_stops(shell, broker, send):
    send("urn:echo", "first")
    send("urn:echo", "second")
    assert shell.run("worker", "shop:app", "--burst").stdout == "first\nsecond\n"
    counts = broker.admin.count("orders")
    assert (counts.ready, counts.in_flight) == (0, 0)


def test_queue_options_replace_the_apps_queue(shell, send):
    for queue in ("orders", "urgent", "bulk"):
        send("urn:echo", queue, queue)
    done = shell.run("worker", "shop:app", "--burst", "--queue", "urgent", "--queue", "bulk")
    assert sorted(done.stdout.split()) == ["bulk", "urgent"]


@pytest.mark.parametrize("processes", [[], ["--processes", "1"]])
def test_the_url_option_gives_the_app_its_broker(shell, cli, send, processes):
    send("urn:echo", "here")
    url = "--url", "sqlite:///other.db"
    cli.run("publish", "urn:echo", '{"text": "there"}', "--queue", "orders", *url)
    assert shell.run("worker", "shop:app", "--burst", *url, *processes).stdout == "there\n"


def test_the_url_option_is_refused_if_the_app_names_another_broker(shell):
    source = "from babelqueue import BabelQueue\napp = BabelQueue('sqlite:///own.db')"
    (shell.folder / "own.py").write_text(source)
    error = shell.error("worker", "own:app", "--url", "sqlite:///other.db", status=2)
    assert "names its own broker" in error


def test_concurrency_runs_handlers_side_by_side(shell, send):
    for _ in range(3):
        send("urn:meet")
    done = shell.run("worker", "shop:app", "--burst", "--concurrency", "3")
    assert sorted(done.stdout) == ["0", "1", "2"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_runs_until_a_signal_and_then_exits_cleanly(shell, broker, send, stop):
    worker = shell.start("worker", "shop:app")
    for name in ("first", "second"):
        send("urn:touch", name)
        wait_until((shell.folder / name).exists)
    worker.send_signal(stop)
    _, log = worker.communicate(timeout=60)
    assert worker.returncode == 0, log
    assert "Traceback" not in log
    assert broker.admin.count("orders").in_flight == 0


def test_failures_are_logged_with_message_text_made_harmless(shell, send):
    send("urn:fail", "\x1b[2J\x9b1m\nforged record")
    send("urn:\x1b]0;title\x07")
    log = shell.run("worker", "shop:app", "--burst").stderr
    assert "urn:fail" in log
    assert r"\x1b[2J\x9b1m" in log
    assert log.replace("\n", "").isprintable()
    assert "\nforged record" not in log


def test_an_outage_is_logged_once_and_without_the_password(shell, send):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"amqp://ada:hunter2@127.0.0.1:{not_listening.getsockname()[1]}/"
        worker = shell.start("worker", "shop:app", "--url", url)
        started, failed = worker.stderr.readline(), worker.stderr.readline()
    assert "is unavailable" in failed
    assert "hunter2" not in started + failed


def test_the_apps_own_logging_is_kept(shell, send):
    (shell.folder / "logged.py").write_text(
        "import logging\nlogging.basicConfig(filename='own.log')\nfrom shop import app"
    )
    send("urn:fail")
    assert shell.run("worker", "logged:app", "--burst").stderr == ""
    assert "urn:fail" in (shell.folder / "own.log").read_text()


@pytest.mark.usefixtures("send")
@pytest.mark.parametrize(
    ("target", "remedy"),
    [
        ("shop", "MODULE:APP"),
        (".shop:app", "MODULE:APP"),
        ("shop.py:app", "without .py"),
        ("absent.jobs:app", "no module 'absent.jobs'"),
        ("shop:queue", "use shop:app"),
        ("shop:fail", "use shop:app"),
    ],
)
def test_a_wrong_target_is_misuse(shell, target, remedy):
    assert remedy in shell.error("worker", target, status=2)


@pytest.mark.parametrize(
    ("source", "place", "cause"),
    [
        ("import os\nos.environ['NOT_SET']", "broken.py:2", "KeyError: 'NOT_SET'"),
        ("\n\nimport absent", "broken.py:3", "No module named 'absent'"),
        ("\ndef", "broken.py, line 2", "SyntaxError"),
        ("import settings", "settings.py:1", "ZeroDivisionError"),
        ("import babelqueue\nbabelqueue.BabelQueue('x://')", "broken.py:2", "must start with"),
    ],
)
def test_an_exception_in_the_users_module_says_where(shell, source, place, cause):
    (shell.folder / "settings.py").write_text("1 / 0")
    (shell.folder / "broken.py").write_text(source)
    error = shell.error("worker", "broken:app", status=1)
    assert place in error
    assert cause in error


def test_strict_order_empties_each_queue_before_the_next(shell, send):
    for queue in ("free", "paid") * 3:
        send("urn:echo", queue, queue)
    done = shell.run(
        "worker", "shop:app", "--burst", "--queue=paid", "--queue=free", "--order=strict"
    )
    assert done.stdout.split() == ["paid"] * 3 + ["free"] * 3


def test_weights_share_the_worker_and_a_queues_name_may_hold_an_equals_sign(shell, send):
    for queue in ("free", "a=1") * 24:
        send("urn:echo", queue, queue)
    options = "--queue=free", "--queue=a=1", "--weight=a=1=5"
    handled = shell.run("worker", "shop:app", "--burst", *options).stdout.split()
    assert len(handled) == 48
    assert 18 <= handled[:24].count("a=1") <= 22


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--weight=orders"], "as in paid=3"),
        (["--weight=orders=0"], "as in paid=3"),
        (["--weight=orders=2", "--order=strict"], "not both"),
        (["--reload", "--burst"], "leave out --burst"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, options, complaint):
    assert complaint in cli.error("worker", "shop:app", *options, status=2)


def test_a_weight_must_name_one_of_the_workers_queues(shell, send):
    assert "consumes 'orders'" in shell.error("worker", "shop:app", "--weight=paid=2", status=2)


def test_the_state_option_gives_the_app_its_store_unless_it_names_one(shell, broker):
    source = "from babelqueue import BabelQueue\napp = BabelQueue({})\n"
    source += "app.register('urn:a', lambda data: 7, track=True)"
    (shell.folder / "shop.py").write_text(source.format(""))
    (shell.folder / "own.py").write_text(source.format("state='memory://'"))
    state = f"sqlite:///{shell.folder}/state.db"
    with BabelQueue(transport=broker, state=state) as app:
        handle = app.job_handle(app.publish("urn:a", {}))
        shell.run("worker", "shop:app", "--burst", "--state", state)
        assert handle.result(0) == 7
    assert "own state store" in shell.error("worker", "own:app", "--state", state, status=2)
