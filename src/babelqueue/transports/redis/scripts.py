"""The Lua scripts, and how many messages one call of a script may carry."""

import os
import time
from importlib.resources import files

from babelqueue.backends.redis.connections import Script

BATCH_MESSAGES = 1000
"""Redis serves nobody else while a script runs, so none handles more messages than this."""


def _load(*parts: str) -> Script:
    folder = files(__package__) / "lua"
    return Script(b"\n".join((folder / f"{part}.lua").read_bytes() for part in parts))


class Scripts:
    """Every script, built on the files that define one layout."""

    def __init__(self, *layout: str) -> None:
        self.send = _load("common", *layout, "write", "send")
        self.settle = _load("common", *layout, "write", "settle")
        self.reserve = _load("common", *layout, "due", "reserve")
        self.migrate = _load("common", *layout, "due", "migrate")
        self.scan = _load("common", *layout, "scan")
        self.browse = _load("common", *layout, "browse")
        self.purge = _load("common", *layout, "purge")
        self.count = _load("common", *layout, "count")
        self.crashes = _load("common", *layout, "crashes")
        self.poll = _load("common", "poll")
        self.push = _load("common", "push")


def token_prefix() -> str:
    """26 hex characters, unique and in time order, since equal scores sort by member."""
    return f"{time.time_ns():016x}{os.urandom(5).hex()}"
