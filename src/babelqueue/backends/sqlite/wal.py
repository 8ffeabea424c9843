"""Keeps the write-ahead log short, without SQLite's automatic checkpoints.

Before 3.51.3, a checkpoint that races a write from another connection can corrupt the database.
So one connection holds the write lock while a second one checkpoints, and no write can race.
"""

import os
import sqlite3
import time

RACE_FIXED_IN = (3, 51, 3)
LIMIT = 4 * 2**20
"""The log is cut back to this size when it restarts, so a longer log needs a checkpoint."""
CHECK_EVERY = 0.003
"""Seconds between two checks of the log's size."""
READER_WAIT = 0.05
"""How long an overdue checkpoint holds writers up while readers finish."""
_VISIBLE_WITHIN = 0.1
"""Seconds from a commit's write to the log until it is on disk and readers can see it."""


def is_fresh(path: str) -> bool:
    """Whether a commit may just have happened. Far cheaper than asking SQLite."""
    try:
        return time.time() - os.stat(f"{path}-wal").st_mtime < _VISIBLE_WITHIN
    except OSError:
        return True


def checkpoint(writer: sqlite3.Connection, helper: sqlite3.Connection, *, overdue: bool) -> None:
    """The next write restarts the log, unless a reader is still using it.

    If readers have prevented that so far, the log is `overdue`, and writers wait for them a little.
    """
    with writer:
        writer.execute("BEGIN IMMEDIATE")
        deadline = time.monotonic() + READER_WAIT
        while True:
            _, frames, copied = helper.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            if not overdue or time.monotonic() > deadline:
                return
            if copied == frames:
                # New readers bypass the log now; let the earlier ones finish.
                time.sleep(READER_WAIT / 2)
                return
            time.sleep(0.002)
