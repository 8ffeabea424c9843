"""A producer, worker or reinjector that is started again whenever it is killed."""

import os
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parent.parent
STOP_SECONDS = 45


class Process:
    def __init__(self, name, arguments, directory, may_repeat):
        self.name = name
        self.may_repeat = may_repeat
        """The most messages that one fault here may cause to run twice."""
        self.fault_lock = threading.Lock()
        self.problems = []
        self.identities = []
        """One for each time that it has been started."""
        self._command = [sys.executable, "-m", *arguments]
        self._log = directory / f"{name}.log"
        self._environment = os.environ | {"XDG_STATE_HOME": str(directory / "state")}

    @property
    def identity(self):
        return f"{self.name}.{self.child.pid}"

    def start(self):
        with self._log.open("ab") as log:
            self.child = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.identities.append(self.identity)

    def kill(self):
        self.check()
        self.child.kill()
        self.child.wait()

    def is_running(self):
        return self.child.poll() is None

    def check(self):
        if (code := self.child.poll()) is not None:
            self.problems.append(f"{self.identity} exited of its own accord, with status {code}")

    def stop(self):
        """Send SIGTERM and wait, as a deployment would."""
        self.check()
        self.child.terminate()
        try:
            # A process that was still starting has no handler for the signal yet.
            if (code := self.child.wait(STOP_SECONDS)) not in (0, -15):
                self.problems.append(f"{self.identity} ended with status {code} on SIGTERM")
        except subprocess.TimeoutExpired:
            self.problems.append(f"{self.identity} still ran {STOP_SECONDS} s after SIGTERM")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.child.kill()
        self.child.wait()
