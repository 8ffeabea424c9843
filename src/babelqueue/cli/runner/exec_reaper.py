"""Kills the programs that `exec` leaves running, however it ends.

This runs as a process of its own. It reads a program's id when that starts and again when it ends,
and its input closes when `exec` is gone.
"""

import os
import signal
import sys
from contextlib import suppress


def kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    running: set[int] = set()
    for line in sys.stdin:
        running ^= {int(line)}
    for pid in running:
        kill_with_children(pid)
