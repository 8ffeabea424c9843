import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.idempotency import PostgresStore
from babelqueue.state.base import ABSENT, Add, Delete, Key, Put
from babelqueue.state.registry import store_for
from tests.servers.base import free_port
from tests.support import wait_until


@pytest.fixture
def url(server_url, queue):
    return f"{server_url('postgres')}?schema={queue}"


def test_later_writes_remove_expired_rows(url, server_url, queue):
    def rows_after_a_write():
        store.commit([[Put(Key("c", "kept"), b"", 600)]])
        return admin.execute(f'SELECT count(*) FROM "{queue}".state').fetchone()[0]

    with store_for(url) as store, psycopg.connect(server_url("postgres"), autocommit=True) as admin:
        store.commit([[Put(Key("c", str(n)), b"", 0.001)] for n in range(500)])
        time.sleep(0.01)
        wait_until(lambda: rows_after_a_write() == 1)


def test_large_commits_in_opposite_orders_lose_no_update(url):
    keys = [Key("c", secrets.token_hex()) for _ in range(8_000)]
    batches = [[[Add(key, 1, 600)] for key in order] for order in (keys, keys[::-1], keys)]
    with store_for(url) as store, ThreadPoolExecutor(3) as pool:
        list(pool.map(store.commit, batches))
        assert {record.value for record in store.get(keys)} == {b"3"}


def test_writes_that_are_refused_or_delete_leave_no_row(url, server_url, queue):
    a, b, c, d = (Key("c", name, "p") for name in "abcd")
    with store_for(url) as store, psycopg.connect(server_url("postgres"), autocommit=True) as admin:
        store.commit([[Put(d, b"", 600)]])
        alone = [[Put(a, b"", 600, b"12345678")], [Delete(b, ABSENT)], [Delete(c)], [Delete(d)]]
        assert [outcome.applied for outcome in store.commit(alone)] == [False, True, True, True]
        assert not store.commit([[Add(a, 1, 600), Put(b, b"", 600, b"12345678")]])[0].applied
        assert admin.execute(f'SELECT * FROM "{queue}".state').fetchall() == []


def test_single_writes_and_groups_exclude_each_other_on_new_keys(url):
    """The first take one statement, and the second a transaction."""

    def count_up(is_single):
        for key in keys:
            if is_single:
                store.update(
                    key,
                    lambda old, key=key: Put(key, b"%d" % (int(old.value if old else 0) + 1), 600),
                )
            else:
                store.commit([[Add(key, 1, 600)]])

    keys = [Key("c", str(n)) for n in range(100)]
    with store_for(f"{url}&pool_size=4") as store, ThreadPoolExecutor(4) as pool:
        list(pool.map(count_up, [True, False] * 2))
        assert {record.value for record in store.get(keys)} == {b"4"}


def test_an_outage_is_typed_and_hides_the_password():
    store = store_for(f"postgres://user:hunter2@127.0.0.1:{free_port()}/shop")
    with pytest.raises(TransportError) as caught:
        store.get([Key("c", "a")])
    assert "hunter2" not in str(caught.value)


def test_the_idempotency_store_refuses_another_kind_of_url():
    with pytest.raises(ConfigurationError, match="postgresql://"):
        PostgresStore("redis://127.0.0.1")
