"""What `--quick` does with each kind of test, in a run of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

SAMPLES = """
import contextlib, subprocess, sys
from tests.servers.kafka import MockCluster
from tests.servers.redis import RedisServer

def test_plain():
    pass

def test_shared_server(redis_url):
    pass

def test_own_server(tmp_path):
    with RedisServer(tmp_path):
        pass

def test_mock_cluster():
    MockCluster().close()

def test_program():
    subprocess.run(["touch", "started"])

def test_program_in_a_handler():
    with contextlib.suppress(BaseException):
        subprocess.run(["touch", "started"])
    assert False

def test_download():
    sys.audit("socket.connect", None, ("example.invalid", 443))  # the event alone, with no socket
"""


def test_a_quick_run_skips_servers_and_programs_and_fails_a_download(tmp_path):
    (tmp_path / "test_samples.py").write_text(SAMPLES)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--quick", "-v"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "CI": "true"},
        capture_output=True,
        text=True,
    )
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", done.stdout)) == {
        "plain": "PASSED",
        "shared_server": "SKIPPED",
        "own_server": "SKIPPED",
        "mock_cluster": "SKIPPED",
        "program": "SKIPPED",
        "program_in_a_handler": "SKIPPED",
        "download": "FAILED",
    }, done.stdout + done.stderr
    assert not (tmp_path / "started").exists()
