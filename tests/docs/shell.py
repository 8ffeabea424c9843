"""Runs a page's shell blocks as its reader would. A page's program calls these between its own."""

import re
import shlex
import signal
import subprocess
from pathlib import Path

from tests.docs.pages import ROOT
from tests.support import wait_until

WAITING_ORDER = 424242
"""A worker that logs nothing shows that it runs by printing this order's number."""

_RUNS_UNTIL_STOPPED = re.compile(
    r"(?!.*--burst).*( worker|_worker| exec| reinject| dashboard| --watch)\b"
)
_IS_RUNNING = re.compile(f"consuming|dashboard is at|moving due messages|Ready/s|{WAITING_ORDER}")

# These two would change the checkout, or run this very suite, so they only plan their work.
_PRELUDE = f"""
set -euo pipefail
make() {{ command make --dry-run --directory {shlex.quote(str(ROOT))} "$@"; }}
pip() {{ command pip "$@" --dry-run --quiet --disable-pip-version-check; }}
"""


def sh(script):
    """Every command must succeed. The last may be one that runs until it is stopped."""
    *earlier, last = script.splitlines()
    if _RUNS_UNTIL_STOPPED.match(last):
        _start_and_stop("\n".join(earlier), last)
    else:
        _output_of(script)


def console(session):
    """Lines after a `$ command` are its output, give or take spacing, and `…` is any text."""
    lines = session.splitlines()
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    shown = _squeezed("\n".join(line for line in lines if not line.startswith("$ ")))
    printed = _squeezed(_output_of("\n".join(commands)))
    pattern = ".+?".join(map(re.escape, shown.split("…")))
    assert re.fullmatch(pattern, printed), f"the page shows\n{shown}\nbut it printed\n{printed}"


def _squeezed(text):
    return " ".join(re.sub("─+", "─", text).split())


def _bash(script, output):
    return subprocess.Popen(
        ["bash", "-c", _PRELUDE + script],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def _output_of(script):
    process = _bash(script, subprocess.PIPE)
    output, _ = process.communicate()
    assert process.returncode == 0, f"status {process.returncode} from\n{script}\n{output}"
    return output


def _start_and_stop(earlier, command):
    log = Path("running.log").resolve()
    log.write_text("")
    with _bash(f"{earlier}\nexec >running.log 2>&1\nexec {command}", None) as process:
        try:
            wait_until(lambda: process.poll() is not None or _IS_RUNNING.search(log.read_text()))
            assert process.poll() is None, f"it ended by itself: {command}\n{log.read_text()}"
        finally:
            process.terminate()
    assert process.returncode in (0, -signal.SIGTERM), f"{command}\n{log.read_text()}"
