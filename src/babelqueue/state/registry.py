"""Which state store a URL or a broker has. Opening one connects to nothing."""

import os
from functools import cache
from importlib import import_module
from typing import Any

from babelqueue.backends import Backend
from babelqueue.core.urls import clean_url
from babelqueue.exceptions import ConfigurationError, TransportError, missing_extra
from babelqueue.state.base import StateStore

# The class in each backend's module under `state`.
_CLASSES = {"sqlite": "SqliteState", "postgres": "PostgresState", "redis": "RedisState"}
# By the scheme, up to any "+".
_BACKENDS = {
    **dict.fromkeys(("sqlite", "memory"), "sqlite"),
    **dict.fromkeys(("postgresql", "postgres"), "postgres"),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys", "unix"), "redis"),
}


def backend_of(url: str) -> str:
    scheme, separator, _ = clean_url(url).partition("://")
    if not separator or not (backend := _BACKENDS.get(scheme.partition("+")[0])):
        raise ConfigurationError(
            "a state store's URL must be one of SQLite, PostgreSQL or Redis, such as "
            "sqlite:///state.db, memory://, postgresql://localhost/shop or redis://localhost"
        )
    return backend


def store_for(url: str) -> StateStore:
    store: StateStore = _class_of(backend_of(url)).from_url(url)
    return store


def configured_store(state: str | StateStore | None) -> StateStore | None:
    """The store that an app's `state` argument names, or else the environment."""
    if state is None:
        state = clean_url(os.environ.get("BABELQUEUE_STATE_URL", "")) or None
    return state if state is None or isinstance(state, StateStore) else store_for(state)


def store_on(backend: Backend) -> StateStore:
    """A store that shares a transport's connections."""
    store: StateStore = _class_of(backend.name)(*backend.arguments)
    return store


def local_store() -> StateStore:
    """A private SQLite file for this user on this machine."""
    from platformdirs import user_state_path

    try:
        folder = user_state_path("babelqueue", appauthor=False)
        if not folder.is_absolute():
            raise RuntimeError("this user has no home folder")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (path := folder / "state.db").touch(0o600)
    except (OSError, RuntimeError) as error:
        raise TransportError(
            f"cannot create the local state file: {error}; give the app a store with state= or "
            "BABELQUEUE_STATE_URL, or set XDG_STATE_HOME to a writable folder"
        ) from error
    return _store_at(str(path))


@cache
def _store_at(path: str) -> StateStore:
    from babelqueue.backends.sqlite.database import Database

    return store_on(Backend("sqlite", (Database(path),)))


def _class_of(backend: str) -> Any:
    try:
        return getattr(import_module(f"{__package__}.{backend}"), _CLASSES[backend])
    except ModuleNotFoundError as error:
        raise missing_extra("this state store", error.name, backend) from None
