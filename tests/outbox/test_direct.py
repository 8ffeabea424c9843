"""`connection=` to the broker's own database, which needs no outbox."""

import asyncio
import shutil
import sqlite3
import subprocess
from pathlib import Path

import psycopg
import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, DuplicateIdError, QueueFull, TransportError
from babelqueue.transports.postgres import direct
from tests.outbox.drivers import KINDS, hold
from tests.outbox.tools import URN, Shop, new_database, take_all
from tests.servers.programs import find_program

sqlite = pytest.mark.parametrize("shop", ["sqlite"], indirect=True)


@pytest.mark.parametrize(("kind", "shop"), [(each, each) for each in KINDS], indirect=["shop"])
def test_messages_share_the_transaction_and_refusals_leave_it_usable(shop, kind):
    async def main():
        async with hold(kind, shop.url) as held:
            await held.publish(app, URN, {"n": "undone"})  # The broker has no tables yet.
            await held.end("rollback")
            shop.query("CREATE TABLE orders (id integer)")
            await held.publish_many(app, URN, [{"n": 1}, {"n": "100% $1 \\ é"}])
            await held.execute("INSERT INTO orders VALUES (7)")
            options = {"priority": 5, "ttl": 60, "key": b"\0", "headers": {"h": "v"}}
            await held.publish(app, URN, {"n": 0}, id="own", dedupe_key="d", **options)
            assert await held.publish(app, URN, {}, dedupe_key="d") == "own"
            with pytest.raises(DuplicateIdError):
                await held.publish(app, URN, {}, id="own")
            with pytest.raises(QueueFull):
                await held.publish(limited, URN, {}, timeout=0)
            await held.publish(app, URN, {}, delay=60)
            assert app.stats().ready == 0
            await held.end("commit")
            await held.publish(app, URN, {"n": "undone"})
            await held.end("rollback")

    with BabelQueue(shop.url) as app, BabelQueue(shop.url, max_pending=3) as limited:
        asyncio.run(main())
        assert (take_all(app), app.stats().delayed) == ([0, 1, "100% $1 \\ é"], 1)
    assert shop.query("SELECT * FROM orders") == [(7,)]
    assert not shop.has_outbox()


@sqlite
def test_a_copy_of_the_queues_file_is_another_database_and_a_link_is_not(shop, tmp_path):
    with BabelQueue(shop.url) as app:
        app.stats()
        app.transport.close()
        shutil.copy(tmp_path / "shop.db", tmp_path / "copy.db")
        (tmp_path / "link.db").symlink_to("shop.db")
        for name in ("copy", "link"):
            with Shop(f"sqlite:///{tmp_path}/{name}.db").connect(isolation_level=None) as db:
                app.publish(URN, {"n": name}, connection=db)
                assert not db.in_transaction
        assert take_all(app) == ["link"]
        assert Shop(f"sqlite:///{tmp_path}/copy.db").relay(app) == 1


@sqlite
@pytest.mark.parametrize(("version", "is_safe"), [((3, 51, 2), False), ((3, 51, 3), True)])
def test_a_checkpoint_that_could_corrupt_the_queue_is_turned_off(
    shop, monkeypatch, version, is_safe
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    with BabelQueue(shop.url) as app, shop.connect() as db:
        db.execute("PRAGMA wal_autocheckpoint = 500")
        app.publish(URN, {}, connection=db)
        assert db.execute("PRAGMA wal_autocheckpoint").fetchone() == (500 if is_safe else 0,)


@sqlite
def test_a_file_that_is_not_yet_a_queue_is_refused_with_the_reason(shop):
    with BabelQueue(shop.url) as app, shop.connect() as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(ConfigurationError, match="babelqueue setup"):
            app.publish(URN, {}, connection=db)
        db.execute("CREATE TABLE pending (id integer)")
        with pytest.raises(ConfigurationError, match="another program's database"):
            app.publish(URN, {}, connection=db)
        assert db.in_transaction


@sqlite
def test_a_lock_that_another_writer_holds_is_the_drivers_error(shop):
    with BabelQueue(shop.url) as app, shop.connect() as other, shop.connect(timeout=0) as db:
        app.stats()
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            app.publish(URN, {}, connection=db)
        other.commit()
        app.publish(URN, {"n": 1}, connection=db)
        db.commit()
        assert take_all(app) == [1]


def publish(app, shop, n, **options):
    with shop.connect(**options) as db:
        app.publish(URN, {"n": n}, connection=db)
        db.commit()


@pytest.mark.parametrize("how", ["template", "dump", "same schema", "empty"])
def test_another_postgresql_database_does_not_swallow_messages(shop, server_url, queue, how):
    with BabelQueue(shop.url) as app:
        app.stats()
        app.transport.close()
        template = queue if how == "template" else "template1"
        with new_database(server_url("postgres"), f"{queue}-copy", template) as url:
            copy = Shop(url)
            if how == "dump":
                restore(dump_of(shop), url)
            elif how == "same schema":
                with BabelQueue(url) as other:
                    other.stats()
            publish(app, shop, "own")
            publish(app, copy, "copy")
            assert take_all(app) == ["own"]
            assert (copy.relay(app), take_all(app)) == (1, ["copy"])
    assert not shop.has_outbox()


def program(name):
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or (
        find_program("initdb", "postgresql").with_name(name)
    )


def dump_of(shop):
    return subprocess.check_output([program("pg_dump"), "--format=custom", shop.url])


def restore(dump, url):
    subprocess.run([program("pg_restore"), "--dbname", url], input=dump, check=True)


def test_a_snapshot_older_than_the_schema_is_refused_and_stays_usable(shop):
    with BabelQueue(shop.url) as app, shop.connect() as db:
        db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with pytest.raises(ConfigurationError, match="snapshot"):
            app.publish(URN, {"n": 0}, connection=db)
        db.execute("SELECT 1")
        db.commit()
        app.publish(URN, {"n": 1}, connection=db)
        db.commit()
        assert (take_all(app), shop.has_outbox()) == ([1], False)


def test_a_connection_that_may_not_write_is_refused_and_stays_usable(shop, queue):
    shop.query(f'CREATE ROLE "{queue}" LOGIN')
    read_only = {"options": "-c default_transaction_read_only=on"}
    with BabelQueue(shop.url) as app:
        for options, cause in (({"user": queue}, "grants"), (read_only, "read-only")):
            with shop.connect(**options) as db:
                with pytest.raises(ConfigurationError, match=cause):
                    app.publish(URN, {}, connection=db)
                db.execute("SELECT 1")


def test_a_dropped_schema_is_made_again(shop):
    with BabelQueue(shop.url) as app:
        for n in range(2):
            shop.query("DROP SCHEMA IF EXISTS babelqueue CASCADE")
            publish(app, shop, n)
            assert take_all(app) == [n]


def test_while_the_broker_is_down_only_a_certain_outbox_is_used(shop, monkeypatch):
    with BabelQueue(f"{shop.url}-missing") as down:
        with pytest.raises(TransportError, match="does not exist"):
            publish(down, shop, 0)
        with shop.store() as store:
            store.create_table()
        publish(down, shop, 1)
        monkeypatch.setattr(direct, "RECHECK_AFTER", 0)
        publish(down, shop, 2)
        with BabelQueue(shop.url) as app:  # Now it has a queue, and so might be the broker.
            assert (shop.relay(app), take_all(app)) == (2, [1, 2])
        with pytest.raises(TransportError):
            publish(down, shop, 3)


def test_a_running_worker_finds_a_message_that_commits_after_later_ones(shop):
    handled = []
    with BabelQueue(shop.url) as app, shop.connect() as db:

        @app.handler(URN)
        def handle(data):
            handled.append(data["n"])
            if data["n"] == "later":
                db.commit()

        app.publish(URN, {"n": "plain"}, connection=db)
        app.publish(URN, {"n": "keyed"}, connection=db, key="k")
        app.publish(URN, {"n": "later"})
        app.run(max_messages=3, timeout=20)
    assert sorted(handled) == ["keyed", "later", "plain"]


def test_the_database_is_recognised_through_pgbouncer(server_url, queue):
    shop = Shop(server_url("pgbouncer"))
    with BabelQueue(f"{shop.url}?schema={queue}") as app:
        publish(app, shop, 1)
        assert take_all(app) == [1]
