"""Kills, a full disk, a clock that jumps and a file that cannot be written."""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from babelqueue import SqliteTransport
from tests.support import wait_until

TOTAL = 100_000
PRODUCER = """
import os, sys
from babelqueue import BabelQueue
app, accepted = BabelQueue(sys.argv[1]), os.open("accepted", os.O_WRONLY | os.O_APPEND)
while True:
    for ids in ([app.publish("urn:x", {})], app.publish_many("urn:x", [{}] * 40)):
        os.write(accepted, "".join(f"\\n{each}\\n" for each in ids).encode())
"""
WORKER = """
import os, sys
from babelqueue import BabelQueue
app, handled = BabelQueue(sys.argv[1]), os.open("handled", os.O_WRONLY | os.O_APPEND)
app.register("urn:x", lambda data, meta: os.write(handled, f"\\n{meta['id']}\\n".encode()))
app.run()
"""
LINE = 38


def run(program, url):
    return subprocess.run([sys.executable, "-c", program, url], capture_output=True, text=True)


def test_no_accepted_message_is_lost_when_producers_and_workers_are_killed(app, url, tmp_path):
    accepted, handled, chance = tmp_path / "accepted", tmp_path / "handled", random.Random(5)
    accepted.touch(), handled.touch()

    def start(program):
        return subprocess.Popen(
            [sys.executable, "-c", program, f"{url}?retry_after=1"], cwd=tmp_path
        )

    def ids(ledger):
        return {line for line in ledger.read_text().split() if len(line) == LINE - 2}

    programs = [PRODUCER, PRODUCER, WORKER, WORKER]
    processes = [start(program) for program in programs]
    try:
        for kill in range(20):
            wait_until(lambda kill=kill: accepted.stat().st_size > (kill + 1) * LINE * TOTAL / 20)
            time.sleep(chance.uniform(0, 0.05))
            victim = chance.randrange(4)
            assert processes[victim].poll() is None
            processes[victim].kill(), processes[victim].wait()
            processes[victim] = start(programs[victim])
        for producer in processes[:2]:
            producer.kill(), producer.wait()
        wait_until(lambda: "default" not in app.storage.queues(), timeout=90)
    finally:
        for process in processes:
            process.kill(), process.wait()
    dead = {message.id for message in app.storage.messages("default.dlq")}
    assert len(ids(accepted)) >= TOTAL
    assert ids(accepted) <= ids(handled) | dead
    assert app.storage.check_integrity() == []


def test_a_full_disk_is_an_error_and_loses_nothing_that_was_accepted(app, url):
    # A limit on file size fails writes as a full disk does, and needs no privileges.
    program = """
import resource, sys
from babelqueue import BabelQueue
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
app = BabelQueue(sys.argv[1])
while True:
    print(app.publish("urn:x", {"text": "x" * 5000}))
"""
    done = run(program, url)
    assert "PublishError: cannot use" in done.stderr
    assert "disk" in done.stderr.splitlines()[-1]
    stored = [message.id for message in app.storage.messages("default", limit=1000)]
    assert stored == done.stdout.split() != []
    assert app.storage.check_integrity() == []


def test_a_queue_can_be_drained_when_its_log_cannot_grow(app, url):
    program = """
import resource, sys
from babelqueue import BabelQueue
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
app = BabelQueue(sys.argv[1])
app.register("urn:x", lambda data: None)
for _ in range(60):
    app.run(max_messages=1)
"""
    app.publish_many("urn:x", [{}] * 60)
    app.close()
    done = run(program, url)
    assert "check that the disk" in done.stderr
    assert (done.returncode, app.storage.queues()) == (0, [])


def test_a_message_whose_retry_is_refused_is_kept_while_others_flow(app, path, caplog):
    runs = []

    def complaints():
        return [text for text in caplog.messages if "could not write to 'default'" in text]

    def handle(data):
        runs.append(data["n"])
        if runs == [1]:
            raise ValueError

    app.register("urn:x", handle)
    failing = app.publish("urn:x", {"n": 1})
    worker = threading.Thread(target=app.run, kwargs={"max_messages": 3}, daemon=True)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
        database.execute(
            "CREATE TRIGGER refuse BEFORE UPDATE OF body ON messages"
            " BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )
        worker.start()
        wait_until(complaints)
        app.publish("urn:x", {"n": 2})
        wait_until(lambda: runs == [1, 2])
        time.sleep(0.5)  # long enough to show a loop
        assert len(complaints()) < 20
        assert app.storage.inspect("default", failing).state == "in_flight"
        database.execute("DROP TRIGGER refuse")
    worker.join(30)
    assert (runs, app.storage.queues()) == ([1, 2, 1], [])


@pytest.mark.parametrize("jump", [-86_400, 86_400])
def test_a_dead_workers_message_comes_back_after_the_clock_jumps(url, monkeypatch, jump):
    true_time = time.time
    with SqliteTransport(f"{url}?retry_after=0.3") as transport:
        transport.publish("q", "abandoned")
        dead, living = transport.open("q"), transport.open("q")
        held = dead.reserve(1, 0)
        living.reserve(0, 0)
        monkeypatch.setattr(time, "time", lambda: true_time() + jump)
        [delivery] = living.reserve(1, 10)
        assert (delivery.body, delivery.lapses) == (b"abandoned", 1)
        assert dead.renew(held) == held


def test_a_clock_that_is_set_back_ends_no_lease_early(url, monkeypatch):
    true_time = time.time
    with SqliteTransport(url) as transport:
        transport.publish("q", "held")
        holder = transport.open("q")
        held = holder.reserve(1, 0)
        monkeypatch.setattr(time, "time", lambda: true_time() - 86_400)
        assert transport.open("q").reserve(1, 0) == []
        assert holder.renew(held) == []


def test_a_read_only_file_is_an_error_and_not_an_empty_queue():
    program = """
import os, sys
from babelqueue import BabelQueue, BabelQueueError
app = BabelQueue(sys.argv[1])
app.publish("urn:x", {})
app.close()
os.chmod(sys.argv[1].removeprefix("sqlite:///"), 0o444)
if os.getuid() == 0:  # root may write anything
    os.setuid(65534)
for use in (lambda: app.publish("urn:x", {}), lambda: app.transport.pop("default", 0)):
    try:
        use()
    except BabelQueueError as error:
        print(error)
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        done = run(program, f"sqlite:///{Path(folder) / 'queue.db'}")
    assert done.stdout.count("must be writable") == 2, done.stderr
