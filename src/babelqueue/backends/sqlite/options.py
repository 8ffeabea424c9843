"""The embedded queue's URLs."""

import os
from urllib.parse import unquote

from babelqueue.backends.sqlite.database import Database
from babelqueue.core.urls import UrlOptions, one_of
from babelqueue.exceptions import ConfigurationError, seconds

DEFAULT_FILE = "babelqueue.db"


class Options:
    def __init__(self, url: str) -> None:
        query = UrlOptions(url)
        self._path = _path_of(query.base)
        self.lease = query.take("retry_after", _lease, 90.0)
        self.keep_finished = query.take("keep_finished", _seconds, 0.0)
        self._synchronous = query.take(
            "synchronous", one_of({"full": "FULL", "normal": "NORMAL"}), "FULL"
        )
        self._busy_timeout = query.take("busy_timeout", _seconds, 30.0)
        self.like = query.take("like", str, None) if self._path is None else None
        """The scheme of the broker whose limits `memory://` is to have."""
        self.like_options = query.remaining
        if self.like is None:
            query.refuse_the_rest(
                "retry_after, keep_finished, synchronous, busy_timeout and, on memory://, like"
            )

    def database(self) -> Database:
        return Database(self._path, self._synchronous, self._busy_timeout)


def _seconds(text: str) -> float:
    return seconds("it", float(text))


def _lease(text: str) -> float:
    if not _seconds(text):
        raise ValueError("a lease must be longer than 0 seconds")
    return float(text)


def _path_of(url: str) -> str | None:
    scheme, _, location = url.partition("://")
    if scheme == "memory" and not location:
        return None
    path = unquote(location[1:]) or DEFAULT_FILE
    if scheme != "sqlite" or location[:1] not in ("", "/") or path == ":memory:" or "\0" in path:
        raise ConfigurationError(
            "the embedded queue's URL is sqlite:///relative.db, sqlite:////absolute.db or memory://"
        )
    # Resolved now, so that a later chdir does not switch queues, and the log is found beside it.
    return os.path.realpath(path)
