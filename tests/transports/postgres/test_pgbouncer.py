"""Through PgBouncer in transaction mode, where no two transactions need share a session."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from babelqueue.testing.contract import TransportContract
from babelqueue.transports.registry import transport_for
from tests.support import wait_until


@pytest.fixture(scope="module")
def server(server_url):
    """With every connection of the pool open, so that statements go round them."""
    url = server_url("pgbouncer")

    def sleep(_):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("SELECT pg_sleep(0.2)")

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(sleep, range(5)))
    return url


class TestThroughPgBouncer(TransportContract):
    @pytest.fixture
    def transport(self, server, lease):
        with transport_for(f"{server}?retry_after={lease}") as transport:
            yield transport


def test_a_worker_runs_and_leaves_nothing_in_the_sessions(app, url, start_worker, admin):
    def follow_up(worker, data):
        if data["n"] < 20:
            with worker.transaction(ack=True):
                worker.publish("urn:x", {"n": data["n"] + 20}, key="k")

    handled = start_worker(url, before=follow_up, concurrency=4)
    for n in range(20):
        app.publish("urn:x", {"n": n})
    wait_until(lambda: sorted(handled) == list(range(40)))
    left = """SELECT pg_backend_pid(), (SELECT count(*) FROM pg_listening_channels())
        + (SELECT count(*) FROM pg_prepared_statements)
        + (SELECT count(*) FROM pg_settings
           WHERE source = 'session' AND name !~* 'name|style|zone|encoding')"""
    sessions = dict(admin.execute(left, prepare=False).fetchone() for _ in range(20))
    assert len(sessions) > 1
    assert set(sessions.values()) == {0}
