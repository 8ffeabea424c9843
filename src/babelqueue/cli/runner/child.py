"""A supervised process: it reports over a socket, and stops when the other end closes."""

import contextlib
import logging
import math
import os
import pickle
import select
import socket
import threading
import time
from collections.abc import Callable

import click

from babelqueue import BabelQueue
from babelqueue.cli.runner.status_reports import Report
from babelqueue.cli.runner.worker_options import WorkerOptions
from babelqueue.core.memory import peak_bytes
from babelqueue.core.middleware import Middleware
from babelqueue.core.signals import EXIT_GRACE
from babelqueue.exceptions import TransportError

log = logging.getLogger("babelqueue.worker")

RECYCLED = 75
"""The exit status that asks for a replacement at once."""
BROKER_FAILED = 69
"""The exit status of a burst whose broker is down. A replacement would fail the same way."""
REPORT_EVERY = 0.5


class Child(Middleware):
    """Its first report waits for the app's lifespan, and so says that the process could start."""

    depth = -math.inf

    def __init__(
        self, app: BabelQueue, channel: int, report: Callable[[], Report], options: WorkerOptions
    ) -> None:
        self._outgrew_its_memory = self._has_started = False
        self._app = app
        self._socket = socket.socket(fileno=channel)
        self._socket.set_inheritable(False)
        self._report = report
        self._options = options
        self._max_memory = options.max_memory
        if self._is_too_large():
            raise click.UsageError(
                f"the app needs {_megabytes():.0f} MB before its first message; raise --max-memory"
            )

    def running(self) -> contextlib.AbstractContextManager[None]:
        with contextlib.suppress(OSError):
            self._socket.sendall(pickle.dumps(self._report()))
        self._has_started = True
        return contextlib.nullcontext()

    def run(self) -> int:
        """Returns the exit status."""
        self._app.middlewares.add(self)
        threading.Thread(
            target=self._report_until_stopped, name="babelqueue-child", daemon=True
        ).start()
        try:
            delivered = self._options.run(self._app)
        except TransportError as error:
            log.error("%s", error)
            return BROKER_FAILED
        is_spent = self._outgrew_its_memory or delivered == self._options.max_messages
        return RECYCLED if is_spent else 0

    def _report_until_stopped(self) -> None:
        with contextlib.suppress(OSError):
            while not self._outgrew_its_memory:
                if self._has_started:
                    self._socket.sendall(pickle.dumps(self._report()))
                if select.select([self._socket], [], [], REPORT_EVERY)[0]:
                    break
                if self._is_too_large():
                    log.warning("replacing this process, which has reached %.0f MB", _megabytes())
                    self._outgrew_its_memory = True
        self._app.stop(is_blameless=not self._outgrew_its_memory)
        time.sleep(self._app.shutdown_timeout + EXIT_GRACE)
        os._exit(1)

    def _is_too_large(self) -> bool:
        return self._max_memory is not None and _megabytes() > self._max_memory


def _megabytes() -> float:
    return (peak_bytes() or 0) / 1e6
