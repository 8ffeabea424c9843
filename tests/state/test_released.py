"""Records that release 0.1.0 wrote. Workers of both releases share them in a rolling deploy."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import redis

from babelqueue import BabelQueue
from babelqueue.core.context import Postpone
from babelqueue.idempotency import RedisStore, SqliteStore, wrap
from babelqueue.retries import RetriesExhausted, RetryStore, durable_retry
from babelqueue.state.base import Key, Put
from tests.state.released.write import LONG, write_idempotency, write_retries

RELEASED = Path(__file__).with_name("released")
PREFIX = "babelqueue:idempotency:"
KEYS = json.loads((RELEASED / "redis.json").read_text())


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path):
    return shutil.copy(RELEASED / "stores.db", tmp_path)


@pytest.fixture(params=["sqlite", "redis"])
def store(request, path, server_url, queue):
    if request.param == "redis":
        with redis.Redis.from_url(url := server_url("redis")) as client:
            client.mset({queue + key: value for key, value in KEYS.items()})
        store = RedisStore(url, key_prefix=queue + PREFIX)
    else:
        store = SqliteStore(f"sqlite:///{path}")
    with store:
        yield store


def test_its_finished_messages_do_not_run_again(store):
    handler = wrap(store, lambda data: pytest.fail("it ran twice"), keep_result=True)
    results = {"remembered": None, "é:\udc80": None, "kept": {"a:b": 1}, "queued": 7}
    assert {name: handler({}, {"id": name, "queue": "first"}) for name in results} == results
    store.forget("kept")
    assert not store.seen("kept")


def test_its_claim_keeps_a_duplicate_waiting(store):
    with pytest.raises(Postpone):
        wrap(store, lambda data: pytest.fail("it ran twice"))({}, {"id": "running"})


def test_its_attempts_still_count(path):
    runs = []
    with RetryStore(f"sqlite:///{path}") as store:
        record = store.get("exhausted")
        assert (record.attempts, record.last_error) == (2, "division by zero")
        for key in "exhausted", "begun":
            with pytest.raises(RetriesExhausted):
                durable_retry(key=key, store=store)(lambda key: runs.append(key) or 1 / 0)(key)
        assert runs == ["begun", "begun"]
        assert store.prune(0) == 2


def test_the_same_calls_still_write_the_same_rows(path, tmp_path):
    url = f"sqlite:///{tmp_path}/new.db"
    with SqliteStore(url, **LONG) as claims, RetryStore(url) as retries:
        write_idempotency(claims)
        write_retries(retries)
    for rows in (
        "SELECT key, holder, result FROM claims WHERE key != 'queued'",
        "SELECT key, attempts, exhausted, last_error FROM retries",
    ):
        assert query(tmp_path / "new.db", rows) == query(path, rows)


def test_the_same_calls_still_write_the_same_keys(redis_url, queue):
    with RedisStore(redis_url, key_prefix=queue + PREFIX) as store:
        write_idempotency(store)
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        written = {key.removeprefix(queue): client.get(key) for key in client.keys(f"{queue}*")}
    assert written == {key: value for key, value in KEYS.items() if key != f"{PREFIX}queued"}


@pytest.mark.parametrize("result", [None, 7, "a: ", {"a:b": [1]}])
def test_it_can_decode_a_result_that_is_kept_now(tmp_path, result):
    with SqliteStore(f"sqlite:///{tmp_path}/new.db") as store:
        wrap(store, lambda data: result, keep_result=True)({}, {"id": "a", "queue": "first"})
        assert (store.seen("a", queue="first"), store.seen("a", queue="second")) == (True, False)
    ((written,),) = query(tmp_path / "new.db", "SELECT result FROM claims")
    assert msgspec.json.decode(written) == result


def test_its_file_gains_state_and_keeps_its_format_version(path):
    before = query(path, "SELECT sql FROM sqlite_master")
    with BabelQueue(f"sqlite:///{path}") as app:
        assert app._store().commit([[Put(Key("c", "a"), b"", 60)]])[0].applied
    assert query(path, "PRAGMA user_version") == [(1,)]
    assert query(path, "SELECT sql FROM sqlite_master WHERE tbl_name != 'state'") == before
