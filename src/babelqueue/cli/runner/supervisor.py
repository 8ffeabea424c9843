"""Keeps a number of worker processes running.

Each is a fresh interpreter, so it inherits no connection or lock. It is told to stop by the closing
of its socket, which also happens if this process is killed. A signal would not do: when a whole
process group is signalled, passing it on would be the second one, which ends a worker at once.
"""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType

from babelqueue.cli.errors import FAILURE, MISUSE
from babelqueue.cli.runner.child import BROKER_FAILED, RECYCLED
from babelqueue.cli.runner.status_reports import Report
from babelqueue.core.backoff import ErrorBackoff
from babelqueue.worker.pump import STALLED_AFTER

log = logging.getLogger("babelqueue.supervisor")

LONGEST_BACKOFF = 30.0
STABLE_AFTER = 10.0
"""A process that has run for this long starts its backoff afresh."""


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number
        self.process: subprocess.Popen[bytes] | None = None
        self.report: Report | None = None
        self.has_reported = self.was_ready = self.is_finished = False
        self.start_at = self.reported_at = 0.0
        self.backoff = ErrorBackoff(LONGEST_BACKOFF)

    def start(self, command: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        options_end = command.index("--") if "--" in command else len(command)
        channel = f"--supervisor={theirs.fileno()}"
        with theirs:
            self.process = subprocess.Popen(
                [*command[:options_end], channel, *command[options_end:]],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.start_at, self.report = time.monotonic(), None
        self._listener = threading.Thread(target=self._listen, args=[self._socket], daemon=True)
        self._listener.start()

    def read_last_reports(self) -> None:
        """After the process has ended. A child that it forked may still hold the socket open."""
        self._listener.join(0.2)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _listen(self, channel: socket.socket) -> None:
        ended = contextlib.suppress(EOFError, OSError, pickle.UnpicklingError)
        with channel, channel.makefile("rb") as reports, ended:
            while True:
                self.report, self.reported_at = pickle.load(reports), time.monotonic()
                self.has_reported = True
                self.was_ready |= self.report.ready


class Supervisor:
    def __init__(self, command: Sequence[str], processes: int, *, burst: bool) -> None:
        self._command = command
        self._slots = [_Slot(number) for number in range(1, processes + 1)]
        self._burst = burst
        self._stopping = self._was_signalled = False
        self._status = 0

    def run(self) -> int:
        """Until stopped, or until every burst has ended. Returns the exit status."""
        self._handle_signals()
        while self._supervise_all():
            time.sleep(0.05)
        return self._status

    def run_reloading(self, has_changed: Callable[[], bool]) -> None:
        """Until stopped. After a change, the processes finish their handlers and are replaced."""
        self._handle_signals()
        while not self._was_signalled:
            is_stale = False
            while self._supervise_all():
                if has_changed():
                    self._stopping = is_stale = True
            if not (is_stale or self._was_signalled):
                log.error("the worker could not start; it will be tried again after a change")
            while not (is_stale or self._was_signalled):
                is_stale = has_changed()
            self._slots = [_Slot(slot.number) for slot in self._slots]
            self._stopping = False

    def reports(self) -> dict[int, Report]:
        silent_since = time.monotonic() - STALLED_AFTER
        return {
            slot.number: Report(
                report.live and slot.reported_at > silent_since,
                report.ready and not self._stopping,
                report.metrics,
            )
            for slot in self._slots
            if slot.process and (report := slot.report)
        }

    def _handle_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
                signal.signal(number, self._forward_signal)

    def _supervise_all(self) -> bool:
        """False once every process has ended for good."""
        self._stopping |= self._was_signalled
        for slot in self._slots:
            self._supervise(slot)
        return not all(slot.is_finished for slot in self._slots)

    def _supervise(self, slot: _Slot) -> None:
        if slot.process is None:
            slot.is_finished |= self._stopping
            # The other processes wait for the first one's report, so that a broken app fails once.
            may_start = slot.number == 1 or self._slots[0].has_reported
            if may_start and not slot.is_finished and time.monotonic() >= slot.start_at:
                slot.start(self._command)
        elif (status := slot.process.poll()) is not None:
            slot.process = None
            slot.read_last_reports()
            self._after_exit(slot, status)
        elif self._stopping:
            slot.ask_to_stop()

    def _after_exit(self, slot: _Slot, status: int) -> None:
        failed = status not in (0, RECYCLED)
        is_misconfigured = status == MISUSE and not any(each.was_ready for each in self._slots)
        cannot_start = is_misconfigured or (failed and not self._slots[0].has_reported)
        # A burst must end, so it does not wait for its broker or its lifespan to recover.
        if self._burst and (status == BROKER_FAILED or (status == FAILURE and not slot.report)):
            self._stopping, self._status = True, 1
        elif self._stopping or cannot_start:
            self._stopping = True
            self._status = self._status or (max(status, 1) if failed else 0)
        elif failed:
            if time.monotonic() - slot.start_at > STABLE_AFTER:
                slot.backoff.failures = 0
            wait = slot.backoff.next_wait()
            how = f"status {status}" if status > 0 else f"signal {-status}"
            log.error("process %d ended with %s; replacing it in %.2g s", slot.number, how, wait)
            slot.start_at = time.monotonic() + wait
        else:
            slot.has_reported = True
            slot.is_finished = self._burst and status == 0

    def _stop(self, number: int, frame: FrameType | None) -> None:
        if self._was_signalled:
            self._forward_signal(signal.SIGKILL, frame)
            os._exit(128 + number)
        self._stopping = self._was_signalled = True

    def _forward_signal(self, number: int, frame: FrameType | None) -> None:
        for slot in self._slots:
            if slot.process:
                slot.process.send_signal(number)
