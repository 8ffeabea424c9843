"""Which state store a URL names."""

from babelqueue.state.base import StateStore


def local_store() -> StateStore:
    """A private SQLite file for this user on this machine."""
    raise NotImplementedError
