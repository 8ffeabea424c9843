import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenacity

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.retries import RetriesExhausted, RetryStore, durable_retry
from tests.servers.redis import RedisServer

CRASH = """
import os
from babelqueue.retries import durable_retry
durable_retry(key="k", max_attempts=2)(os._exit)(9)
"""


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'babelqueue.db'}"


@pytest.fixture(params=["file", "memory", "postgres", "redis"])
def store(request, url, server_url, queue):
    if request.param == "postgres":
        url = f"{server_url('postgres')}?schema={queue}"
    if request.param == "redis":
        url = request.getfixturevalue("own_redis").url
    with RetryStore("memory://" if request.param == "memory" else url) as store:
        yield store
        store.prune(0)


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    """Not the shared server, because `prune` reaches every record."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["plain", "async"])
def retried(request, store):
    """Makes either kind of function, which raises or returns each of a list in turn."""

    def plain(outcomes, fn=None):
        if isinstance(outcome := outcomes.pop(0), BaseException):
            raise outcome
        return outcome

    async def on_loop(outcomes, fn=None):
        return plain(outcomes)

    def make(**options):
        decorate = durable_retry(**{"key": "k", "store": store} | options)
        if request.param == "plain":
            return decorate(plain)
        return lambda *args, **kwargs: asyncio.run(decorate(on_loop)(*args, **kwargs))

    return make


def test_success_clears_the_record(retried, store):
    assert retried()([OSError(), OSError(), "done"]) == "done"
    assert store.get("k") is None


def test_an_exhausted_key_does_not_run_until_it_is_reset(retried, store):
    outcomes = [OSError("one"), last := OSError("two"), "done"]
    with pytest.raises(RetriesExhausted) as raised:
        retried(max_attempts=2)(outcomes)
    assert (raised.value.key, raised.value.attempts, raised.value.__cause__) == ("k", 2, last)
    record = store.get("k")
    assert (record.attempts, record.exhausted, record.last_error) == (2, True, "two")
    with pytest.raises(RetriesExhausted):
        retried(max_attempts=5)(outcomes)
    store.reset("k")
    assert retried()(outcomes) == "done"


def test_the_backoff_resumes_from_the_stored_count(retried):
    waits = []
    call = retried(
        max_attempts=9,
        retry=tenacity.retry_if_exception_type(OSError),
        wait=lambda state: waits.append(state.attempt_number) or 0,
    )
    with pytest.raises(KeyError):
        call([OSError(), KeyError()])
    call([OSError(), "done"])
    assert waits == [1, 3]


def test_a_refused_result_is_retried(retried):
    assert retried(retry=tenacity.retry_if_result(lambda n: n < 2))([0, 1, 2]) == 2


def test_cancellation_is_not_retried(retried):
    with pytest.raises(asyncio.CancelledError):
        retried()([asyncio.CancelledError(), "done"])


def test_each_key_has_its_own_attempts(retried):
    call = retried(key=lambda outcomes, fn: fn, max_attempts=1)
    with pytest.raises(RetriesExhausted):
        call([OSError("\udc80")], fn="\udc80")
    assert call(["done"], fn="b") == "done"


def test_attempts_that_kill_the_process_count(tmp_path):
    command = [sys.executable, "-c", CRASH]
    runs = [subprocess.run(command, cwd=tmp_path, capture_output=True) for _ in range(3)]
    assert [run.returncode for run in runs] == [9, 9, 1]
    assert b"has used its 2 attempts" in runs[2].stderr


def test_concurrent_callers_share_the_attempts(url):
    runs = []

    def call(_):
        with RetryStore(url) as store, pytest.raises(RetriesExhausted):
            durable_retry(key="k", store=store, max_attempts=20)(lambda: runs.append(1) or 1 / 0)()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert len(runs) == 20


def test_old_records_are_pruned_by_the_store_or_by_the_queue(url):
    with RetryStore(url) as store, BabelQueue(url) as app:
        for prune in store.prune, lambda age: app.storage.maintain(keep_retries=age):
            with pytest.raises(RetriesExhausted):
                durable_retry(key="k", store=store)(lambda: 1 / 0)()
            prune(3600)
            assert store.get("k")
            prune(0)
            assert store.get("k") is None


def test_pruning_reaches_every_old_record_and_no_other(store):
    for number in range(1010):
        store._state.commit([[store._put(str(number), 1, False, None)]], durable=False)
    assert store.prune(3600) == 0
    assert store.prune(0) == 1010
    assert store.get("999") is None


def test_nothing_runs_while_the_store_is_down(tmp_path):
    store = RetryStore(f"sqlite:///{tmp_path}/missing/retries.db")
    with pytest.raises(TransportError):
        durable_retry(key="k", store=store)(pytest.fail)()


@pytest.mark.parametrize(
    "options",
    [
        {"key": ""},
        {"key": lambda *_: None},
        {"max_attempts": 0},
        {"wait": -1},
        {"retry": OSError},
        {"store": "memory://"},
    ],
)
def test_a_wrong_option_is_refused(retried, options):
    with pytest.raises(ConfigurationError):
        retried(**options)(["done"])


@pytest.mark.parametrize("function", [lambda: (yield), lambda: asyncio.sleep(0)])
def test_a_function_whose_work_would_come_later_is_refused(store, function):
    with pytest.raises(ConfigurationError):
        durable_retry(key="k", store=store)(function)()
