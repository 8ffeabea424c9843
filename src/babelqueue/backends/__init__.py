"""Connections to SQLite, PostgreSQL and Redis, for transports and state stores alike."""

from typing import NamedTuple


class Backend(NamedTuple):
    """A transport's connections, on which a state store can be opened."""

    name: str
    """The module under `state` that has the store."""
    arguments: tuple[object, ...]
    """For the store's constructor."""
