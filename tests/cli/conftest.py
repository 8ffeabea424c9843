import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from babelqueue import BabelQueue
from babelqueue.cli import main
from babelqueue.transports.registry import transport_for

PROGRAM = Path(sys.executable).with_name("babelqueue")


class Shell:
    """Runs the installed `babelqueue` command in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.env = dict(os.environ)
        self.started = []

    def start(self, *arguments, stdin=subprocess.DEVNULL):
        process = subprocess.Popen(
            [PROGRAM, *arguments],
            cwd=self.folder,
            env=self.env,
            text=True,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=60)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def error(self, *arguments, status):
        """The one line that a failed command prints."""
        done = self.run(*arguments, status=status)
        assert done.stdout == ""
        assert len(done.stderr.splitlines()) == 1, done.stderr
        assert done.stderr.startswith("Error: ")
        return done.stderr


class Cli(Shell):
    """The same, within this process, which is far quicker."""

    def run(self, *arguments, status=0, input=None):
        done = CliRunner().invoke(main, arguments, input, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    for name in ("URL", "QUEUE", "DEAD_LETTER_QUEUE", "STATE_URL"):
        monkeypatch.delenv(f"BABELQUEUE_{name}", raising=False)
    monkeypatch.setenv("BABELQUEUE_CONFIG", str(tmp_path / "settings" / "config.toml"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(tmp_path)


@pytest.fixture
def app(broker):
    with BabelQueue(transport=broker, max_attempts=1) as app:
        app.stats()  # creates the file
        yield app


@pytest.fixture
def shell(tmp_path, no_settings):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        with process:
            process.kill()


@pytest.fixture
def broker(tmp_path):
    """The embedded queue that commands use when they are given no URL."""
    with transport_for(f"sqlite:///{tmp_path}/babelqueue.db") as transport:
        yield transport


@pytest.fixture
def run(tmp_path):
    def run(*command, stdout=subprocess.PIPE):
        return subprocess.run(
            command, cwd=tmp_path, text=True, stdout=stdout, stderr=subprocess.PIPE, timeout=60
        )

    return run
