"""When a store in a database removes expired rows."""

import time

_INTERVAL = 1.0
"""Seconds between two searches for expired rows, unless the last one left some behind."""
_LEAST = 100


class Sweeps:
    """Commits remove more rows than they add, so the table stays bounded without `maintain`."""

    def __init__(self) -> None:
        self._due_at = 0.0

    def limit(self, written: int) -> int:
        """How many rows a commit may remove. 0 if no sweep is due."""
        return _LEAST + 2 * written if time.monotonic() >= self._due_at else 0

    def note(self, removed: int, limit: int) -> None:
        if removed < limit:
            self._due_at = time.monotonic() + _INTERVAL
