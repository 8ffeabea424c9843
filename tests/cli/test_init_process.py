import subprocess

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


@pytest.mark.parametrize("options", [[], ["--processes", "1"]])
def test_as_pid_1_a_worker_reaps_orphans_and_stops_on_sigterm(app, tmp_path, options):
    if subprocess.run(["sh", "-c", " ".join([*AS_PID_1, "true"])]).returncode:
        pytest.skip("this machine cannot make a PID namespace")
    (tmp_path / "shop.py").write_text(APP)
    app.publish("urn:x", {})
    command = [*AS_PID_1, PROGRAM, "worker", "shop:app", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "reaped; own child gave 7\n"), done.stderr
