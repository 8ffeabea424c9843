from contextlib import ExitStack

from babelqueue.backends.redis import pools, urls
from babelqueue.core.urls import UrlOptions
from tests.support import wait_until


def test_a_full_pool_lends_an_extra_connection_and_closes_it_afterwards(private, monkeypatch):
    monkeypatch.setattr(pools, "_LONGEST_WAIT", 0.001)
    pool = pools.BoundedPool(urls.connect_to(UrlOptions(private.url)))

    def connections():
        return private.client.info()["connected_clients"] - 1

    with ExitStack() as loans:
        for _ in range(20):
            loans.enter_context(pool.borrow("key")).call("PING")
        assert connections() == 20
    wait_until(lambda: connections() == 16)
    pool.close()
    wait_until(lambda: connections() == 0)
