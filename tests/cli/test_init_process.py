import subprocess
import sys

import pytest

from tests.cli.conftest import PROGRAM

AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
APP = """
import os, signal, subprocess, time
from babelqueue import BabelQueue

app = BabelQueue()

@app.handler("urn:x")
def leave_an_orphan(data):
    own = subprocess.Popen(["sh", "-c", "exit 7"])
    orphan = int(subprocess.check_output(["sh", "-c", "sleep 0.1 >&- & echo $!"]))
    try:
        while True:
            os.kill(orphan, 0)  # succeeds for a zombie too
            time.sleep(0.02)
    except ProcessLookupError:
        print("reaped; own child gave", own.wait())
    os.kill(1, signal.SIGTERM)
"""
MANAGE = """
import os, threading
import django
from django.conf import settings
from django.core.management import execute_from_command_line
import shop

settings.configure(INSTALLED_APPS=["babelqueue.django"], BABELQUEUE={"broker_url": %r})
django.setup()
os.chdir("/")
exporter = threading.Thread(target=threading.Event().wait, daemon=True)
exporter.start()

from babelqueue.django import get_app

@get_app().handler("urn:x")
def handle(data):
    print("the project's thread is alive:", exporter.is_alive())
    shop.leave_an_orphan(data)

execute_from_command_line()
"""


@pytest.fixture(autouse=True)
def pid_namespaces():
    if subprocess.run(["sh", "-c", " ".join([*AS_PID_1, "true"])]).returncode:
        pytest.skip("this machine cannot make a PID namespace")


@pytest.mark.parametrize("options", [[], ["--processes", "1"]])
def test_as_pid_1_a_worker_reaps_orphans_and_stops_on_sigterm(app, tmp_path, options):
    (tmp_path / "shop.py").write_text(APP)
    app.publish("urn:x", {})
    command = [*AS_PID_1, PROGRAM, "worker", "shop:app", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "reaped; own child gave 7\n"), done.stderr


def test_as_pid_1_djangos_worker_reaps_orphans_and_keeps_the_projects_threads(app, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "manage.py").write_text(MANAGE % f"sqlite:///{tmp_path}/babelqueue.db")
    app.publish("urn:x", {})
    command = [*AS_PID_1, sys.executable, "manage.py", "babelqueue_worker"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "the project's thread is alive: True",
        "reaped; own child gave 7",
        "Processed 1 message(s).",
    ]
