"""What every server has in common: a process, a port and a log."""

import socket
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from tests.support import wait_until

LOOPBACK = "127.0.0.1"


def free_port():
    """A port that the system gives to nobody else for a minute, since a server may start slowly.

    A closed connection keeps it in TIME_WAIT, which does not hinder a server with SO_REUSEADDR.
    """
    with (
        socket.create_server((LOOPBACK, 0)) as probe,
        socket.create_connection(probe.getsockname()),
    ):
        probe.accept()[0].close()
        return probe.getsockname()[1]


class Server(ABC):
    """A server that keeps its files in `directory`, and its port across restarts."""

    start_timeout = 30

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.log = self.directory / f"server-{self.port}.log"
        self.process = None

    @property
    @abstractmethod
    def url(self): ...

    @abstractmethod
    def command(self):
        """The arguments that run the server in the foreground, on loopback only."""

    @abstractmethod
    def is_ready(self):
        """Whether it serves clients now. An `OSError` means no."""

    def start(self):
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            wait_until(self._has_started, timeout=self.start_timeout)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self.process is None:
            return
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process = None

    def kill(self):
        """Stop it with no chance to write anything down."""
        self.process.kill()
        self.stop()

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def _has_started(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} exited:\n{self.log.read_text()[-2000:]}")
        try:
            return self.is_ready()
        except OSError:
            return False
