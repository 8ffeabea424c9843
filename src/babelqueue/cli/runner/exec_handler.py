"""The handler behind `babelqueue exec`: it runs a program for each message."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, TextIO

import click

from babelqueue import BabelQueue
from babelqueue.cli.escaping import printable
from babelqueue.cli.runner import exec_reaper
from babelqueue.core.context import Call, Postpone, current_call
from babelqueue.envelope.records import MAX_ERROR_CHARACTERS
from babelqueue.envelope.summary import summary_of

_TAIL_BYTES = MAX_ERROR_CHARACTERS // 2 - 50


class ProgramError(Exception):
    """The program failed, or ran out of time."""


class ExecHandler:
    def __init__(self, app: BabelQueue, command: Sequence[str], timeout: float | None) -> None:
        self._app = app
        self._command = command
        self._timeout = timeout
        self._printing = threading.Lock()
        self._cannot_start = ""

    def serve(self, queues: Sequence[str], burst: bool) -> None:
        self._app.register("*", self._handle)
        self._app.routes.catch_all = self._app.routes.pop("*")
        command = [sys.executable, "-I", "-S", exec_reaper.__file__]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as reaper:
            assert reaper.stdin
            self._reaper = reaper.stdin
            self._app.run(queues, burst=burst)
        if self._cannot_start:
            raise click.ClickException(self._cannot_start)

    def _handle(self, data: object) -> None:
        call = current_call.get()
        assert call
        # Files and not pipes, since a pipe can fill and a grandchild can hold one open for ever.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            stdin.write(call.delivery.body + b"\n")
            stdin.seek(0)
            fault = self._wait_for(self._start(call, stdin, stdout, stderr))
            if fault:
                raise ProgramError("\n".join(filter(None, (fault, _tail(stderr), _tail(stdout)))))
            # The program succeeded, so a failure to print its output must not cause a retry.
            with self._printing, suppress(OSError):
                _copy_output(stdout, sys.stdout)
                _copy_output(stderr, sys.stderr)

    def _start(
        self, call: Call, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        summary = summary_of(call.envelope)
        facts = {
            "MESSAGE_ID": summary.id,
            "URN": summary.urn,
            "TRACE_ID": summary.trace_id,
            "ATTEMPTS": str(summary.attempts),
        }
        variables = {f"BABELQUEUE_{name}": printable(it[:1_000]) for name, it in facts.items()}
        try:
            # In a new session it gets no Ctrl-C, and a timeout can kill its children with it.
            return subprocess.Popen(
                self._command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | variables,
                start_new_session=True,
            )
        except OSError as error:
            # No message is to blame, so none may be dead-lettered for it.
            self._cannot_start = (
                f"cannot start {self._command[0]!r}: {error.strerror}; if it is a script, check "
                "its #! line. The messages are still on the queue"
            )
            self._app.stop()
            raise Postpone(self._cannot_start) from None

    def _wait_for(self, process: subprocess.Popen[bytes]) -> str:
        """What went wrong, or ""."""
        self._tell_reaper(process)
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            exec_reaper.kill_with_children(process.pid)
            process.wait()
            return f"killed after its timeout of {self._timeout:g} s"
        finally:
            self._tell_reaper(process)
        if status < 0:
            return f"killed by signal {-status}"
        return f"exit status {status}" if status else ""

    def _tell_reaper(self, process: subprocess.Popen[bytes]) -> None:
        # Losing the reaper must not fail a message whose program has run.
        with suppress(OSError, ValueError):
            self._reaper.write(b"%d\n" % process.pid)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return file.read(_TAIL_BYTES).decode(errors="replace").strip()


def _copy_output(file: IO[bytes], stream: TextIO) -> None:
    file.seek(0)
    if stream.isatty():
        for line in file:
            text = line.decode(errors="backslashreplace").rstrip("\r\n").expandtabs()
            print(printable(text), file=stream)
    else:
        shutil.copyfileobj(file, stream.buffer)
    stream.flush()
