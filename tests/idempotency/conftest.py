from contextlib import ExitStack

import pytest

from babelqueue.idempotency import InMemoryStore, PostgresStore, RedisStore, SqliteStore


@pytest.fixture(params=["memory", "sqlite", "postgres", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def store_options(kind, tmp_path, server_url, queue):
    if kind == "postgres":
        return {"url": f"{server_url('postgres')}?schema={queue}"}
    if kind == "redis":
        return {"url": server_url("redis"), "key_prefix": f"{queue}:"}
    return {"url": f"sqlite:///{tmp_path / 'queue.db'}"} if kind == "sqlite" else {}


@pytest.fixture
def make_store(kind, store_options):
    store_class = {
        "memory": InMemoryStore,
        "sqlite": SqliteStore,
        "postgres": PostgresStore,
        "redis": RedisStore,
    }[kind]
    with ExitStack() as stores:
        yield lambda **options: stores.enter_context(store_class(**store_options | options))


@pytest.fixture
def store(make_store):
    return make_store()
