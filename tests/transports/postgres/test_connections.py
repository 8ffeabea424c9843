"""How many connections are used, and what happens when they fail."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from babelqueue.exceptions import BusyError, PublishError, TransportError
from babelqueue.state.base import Add, Key
from babelqueue.state.registry import store_on
from tests.servers.postgres import PostgresServer, PostgresStandby
from tests.support import wait_until


def numbered(numbers):
    return [{"n": n} for n in numbers]


def test_many_queues_and_threads_share_four_connections(
    server, schema, url, open_app, start_worker, backends
):
    def use_everything(worker, data):
        store = store_on(worker.transport.backend)
        store.commit([[Add(Key("c", "count"), 1, 60)]])
        store.get([Key("c", "count")])
        worker.publish("urn:x", {}, queue="elsewhere")

    app, queues = open_app(f"{server}?schema={schema}"), [f"q{n}" for n in range(30)]
    for queue in queues:
        app.publish_many("urn:x", numbered(range(10)), queue=queue)
    handled, counts = start_worker(url, queues, use_everything, concurrency=32), []
    wait_until(lambda: counts.append(len(backends())) or len(handled) == 300)
    assert max(counts) == 4
    assert store_on(app.transport.backend).get([Key("c", "count")])[0].value == b"300"


def test_closing_leaves_no_connection(app, backends):
    app.publish("urn:x", {})
    with app.receive(timeout=1):
        assert backends()
    app.close()
    wait_until(lambda: not backends())


def test_killed_backends_lose_nothing(server, schema, url, open_app, start_worker, admin, backends):
    def kill():
        for pid in backends():
            admin.execute("SELECT pg_terminate_backend(%s)", [pid])

    def kill_once(worker, data):
        if data["n"] in doomed:
            doomed.remove(data["n"])
            kill()

    app, doomed = open_app(f"{server}?schema={schema}"), {50, 150}
    app.publish_many("urn:x", numbered(range(200)))
    handled = start_worker(f"{url}&retry_after=2", before=kill_once)
    wait_until(lambda: len(set(handled)) == 200 and not app.stats().in_flight)
    kill()
    app.publish("urn:x", {"n": "later"})
    wait_until(lambda: "later" in handled)
    assert app.stats().dead == 0


def test_a_publisher_does_not_notice_that_its_idle_connection_was_killed(app, admin, backends):
    app.publish("urn:x", {})
    admin.execute("SELECT pg_terminate_backend(%s, 10000)", [*backends()])
    app.publish("urn:x", {})
    assert app.stats().ready == 2


def test_a_full_pool_is_a_typed_error_with_nothing_written(url, open_app, backends, admin, schema):
    app = open_app(f"{url}&pool_size=1&socket_timeout=0.3")
    database = app.transport._database
    database.options.socket_timeout = 10
    app.stats()
    database.options.socket_timeout = 0.3
    lock = f"SELECT FROM pg_advisory_xact_lock(hashtext('{schema} pool'))"
    with ThreadPoolExecutor(1) as pool, admin.transaction():
        admin.execute(lock)
        pool.submit(database.query, lock, timeout=60)
        blocked = "SELECT FROM pg_locks WHERE NOT granted AND pid = ANY(%s)"
        wait_until(lambda: admin.execute(blocked, [list(backends())]).rowcount)
        with pytest.raises(BusyError, match="pool_size"):
            app.publish("urn:x", {})
    database.options.socket_timeout = 10
    assert app.stats().ready == 0


@pytest.mark.parametrize("limit", [0, 1])
def test_a_worker_waits_for_a_server_that_has_no_room(
    app, url, start_worker, admin, schema, caplog, limit
):
    """With one connection left, the pool and the listener compete for it."""
    app.publish_many("urn:x", numbered(range(20)))
    admin.execute(f"CREATE ROLE {schema} LOGIN CONNECTION LIMIT {limit}")
    admin.execute(f"GRANT pg_read_all_data, pg_write_all_data TO {schema}")
    handled = start_worker(url.replace("postgres@", f"{schema}@"))
    if not limit:
        wait_until(lambda: "too many connections" in caplog.text)
        admin.execute(f"ALTER ROLE {schema} CONNECTION LIMIT 4")
    wait_until(lambda: len(handled) == 20)
    app.publish("urn:x", {"n": 20})
    wait_until(lambda: handled == list(range(21)))


def test_a_worker_follows_a_failover(tmp_path, open_app, start_worker, cleanup, caplog):
    primary = cleanup.enter_context(PostgresServer(tmp_path))
    open_app(primary.url).stats()
    standby = cleanup.enter_context(PostgresStandby(tmp_path, primary))
    url = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
    app, handled = open_app(url), start_worker(url)
    app.publish("urn:x", {"n": "before"})
    wait_until(lambda: handled and not app.stats().in_flight)
    app.publish("urn:x", {"n": "waiting"}, queue="other")

    primary.stop()  # It sends its standby everything first.
    # The lowest psycopg gives only the last host's error.
    why = "Connection refused" if psycopg.__version__ == "3.2.1" else "read-only"
    with pytest.raises(PublishError, match=why):
        app.publish("urn:x", {"n": "refused"})
    wait_until(lambda: "unavailable" in caplog.text)
    with psycopg.connect(standby.url, autocommit=True) as connection:
        connection.execute("SELECT pg_promote()")
    app.publish("urn:x", {"n": "after"})
    wait_until(lambda: handled == ["before", "after"])
    assert app.stats("other").ready == 1


def test_a_server_that_turns_read_only_is_an_outage(
    server, admin, schema, open_app, start_worker, caplog
):
    """As behind a proxy, which lets clients connect to a demoted primary."""

    def set_read_only(value):
        admin.execute(f"ALTER ROLE {schema} SET default_transaction_read_only = {value}")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = %s",
            [schema],
        )

    def demote(worker, data):
        if data["n"] == 0:
            set_read_only("on")

    admin.execute(f"CREATE ROLE {schema} LOGIN SUPERUSER")
    url = f"{server}?schema={schema}&target_session_attrs=any".replace("postgres@", f"{schema}@")
    app = open_app(url)
    app.publish_many("urn:x", numbered(range(3)))
    handled = start_worker(url, before=demote)
    wait_until(lambda: "read-only" in caplog.text)
    with pytest.raises(TransportError, match="point the URL at the primary"):
        app.publish("urn:x", {"n": "refused"})
    admin.execute(f"ALTER ROLE {schema} RESET default_transaction_read_only")
    wait_until(lambda: handled == [0, 1, 2] and not app.stats().in_flight)
    assert app.stats().dead == 0
