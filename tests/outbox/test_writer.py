"""`connection=`, where the broker is somewhere else."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psycopg
import pytest
import sqlalchemy
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.otel import instrument
from babelqueue.outbox import table
from babelqueue.testing import record
from tests.outbox.drivers import KINDS, hold
from tests.outbox.tools import URN, number_of, relay_of, take_all
from tests.support import wait_until

RELEASED = Path(__file__).with_name("released")
both = pytest.mark.parametrize("shop", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def app(broker):
    return BabelQueue(transport=broker)


def publish(app, shop, numbers, **options):
    with shop.connect() as db:
        app.publish_many(URN, [{"n": n} for n in numbers], connection=db, **options)
        db.commit()


@pytest.mark.parametrize(("kind", "shop"), [(each, each) for each in KINDS], indirect=["shop"])
def test_a_row_commits_and_rolls_back_with_the_callers_transaction(app, shop, kind):
    text = "100% $1 ? :x 'é\\\" \0 😀"

    async def main():
        async with hold(kind, shop.url) as held:
            for end in ("rollback", "commit", "rollback"):
                await held.publish(app, URN, {"n": f"{end} {text}"})
                await held.publish_many(app, URN, ({"n": n} for n in range(3)), key="k")
                await held.end(end)

    asyncio.run(main())
    assert app.stats().ready == 0
    assert shop.relay(app) == 4
    assert take_all(app) == [f"commit {text}", 0, 1, 2]


@both
def test_async_forms_take_a_plain_connection_and_an_async_iterable(app, shop):
    async def payloads():
        for n in range(1, 1_002):
            yield {"n": n}

    with shop.connect() as db:
        asyncio.run(app.apublish(URN, {"n": 0}, connection=db))
        asyncio.run(app.apublish_many(URN, payloads(), connection=db))
        db.commit()
    shop.relay(app)
    assert app.transport.numbers == list(range(1_002))


@both
def test_a_row_carries_all_that_a_publish_does(broker, shop):
    app = BabelQueue(transport=broker, subscribers={"orders": ["mail", "bill"]})
    with shop.connect() as db:
        common = {"key": b"\xff", "headers": {"h": "v"}, "trace_id": "t", "meta": {"m": 1}}
        id = app.publish(URN, {}, queue="orders", delay=60, connection=db, **common)
        for own in ("own", "second"):
            app.publish(URN, {}, priority=9, ttl=60, id=own, dedupe_key="d", connection=db)
        db.commit()
    sent = []
    broker.rejects = sent.append
    shop.relay(BabelQueue(transport=broker))
    mail, bill, placed, _ = sent
    assert [(each.queue, each.summary.id) for each in (mail, bill)] == [
        ("orders.mail", id),
        ("orders.bill", id),
    ]
    assert (mail.key, mail.headers, mail.summary.trace_id) == (b"\xff", {"h": "v"}, "t")
    assert b'"m":1' in mail.body
    assert 0 < mail.delay < 60
    assert (placed.options.priority, placed.options.own_id) == (9, "own")
    assert 0 < placed.options.ttl < 60
    assert app.stats().ready == 1


@both
def test_one_keys_rows_keep_their_order_through_a_failure(app, broker, shop):
    publish(app, shop, [1], key="a")
    broker.rejects = lambda message: number_of(message) == 1
    with shop.store() as store:
        relay = relay_of(app, store, backoff_step=60, backoff_cap=60)
        relay.run_once()
        publish(app, shop, [2], key="a")
        publish(app, shop, [3], key="b")
        relay.run_once()
    assert broker.numbers == [3]
    broker.rejects = lambda message: False
    shop.query("UPDATE babelqueue_outbox SET due_at = 1 WHERE attempts > 0")
    shop.relay(app)
    assert broker.numbers == [3, 1, 2]


@both
def test_one_keys_rows_keep_their_order_among_relays(app, broker, shop):
    publish(app, shop, range(200), key="a")

    def relay(_):
        with shop.store() as store:
            relay = relay_of(app, store, batch_size=5)
            wait_until(lambda: relay.drain() and len(broker.numbers) >= 200)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(relay, range(4)))
    assert take_all(app) == list(range(200))


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_hooks_spans_and_recordings_see_a_message_once_when_it_is_saved(app, shop):
    provider, spans, events = TracerProvider(), InMemorySpanExporter(), []
    provider.add_span_processor(SimpleSpanProcessor(spans))
    instrument(app, tracer_provider=provider)
    app.on("published")(events.append)
    with record(app) as sent:
        publish(app, shop, [1])
        assert (len(sent), len(events), len(spans.get_finished_spans())) == (1, 1, 1)
        assert shop.relay(app) == 1
    (span,) = spans.get_finished_spans()
    assert (len(sent), len(events)) == (1, 1)
    assert f"{span.context.span_id:016x}" in app.transport.pop("default").headers["traceparent"]


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_encrypted_fields_stay_encrypted(shop):
    schema = {"properties": {"n": {"type": "string", "x-gdpr-sensitive": True}}}
    fields = EncryptedFields({"urn:secret": schema}, AesGcmCipher(os.urandom(32)))
    with BabelQueue("memory://", schemas=fields) as app, shop.connect() as db:
        data = fields.encrypted("urn:secret", {"n": "4111 1111"})
        app.publish("urn:secret", data, connection=db)
        with pytest.raises(ValueError, match="encrypt"):
            app.publish("urn:secret", {"n": "4111 1111"}, connection=db)
        db.commit()
        assert "4111 1111" not in str(shop.query("SELECT * FROM babelqueue_outbox"))
        assert (shop.relay(app), take_all(app)) == (1, [data["n"]])


@both
@pytest.mark.parametrize("upgrade", [None, "publish", "create_table"])
def test_a_released_table_is_relayed_and_gains_its_columns(app, shop, upgrade):
    if shop.is_postgres:
        shop.query((RELEASED / "outbox.sql").read_text())
    else:
        shutil.copy(RELEASED / "outbox.db", shop.url.removeprefix("sqlite:///"))
    with shop.store() as store:
        assert relay_of(app, store, batch_size=1).flush().published == 1
        if upgrade == "create_table":
            store.create_table()
            shop.query("SELECT options, key_digest FROM babelqueue_outbox")
        if upgrade:
            publish(app, shop, [3], delay=60)
        relay_of(app, store).drain()
    assert (take_all(app, "orders"), take_all(app)) == ([1], [2])
    assert app.stats().delayed == bool(upgrade)


def test_a_role_that_may_not_make_the_table_is_told_how_and_keeps_its_transaction(app, shop, queue):
    shop.query(f'CREATE ROLE "{queue}" LOGIN; REVOKE CREATE ON SCHEMA public FROM public')
    with shop.connect(user=queue) as db:
        for cause, remedy in (("permission denied", "run: "), ("may not write", "run ")):
            with pytest.raises(ConfigurationError, match=cause) as refusal:
                app.publish(URN, {}, connection=db)
            assert db.execute("SHOW lock_timeout").fetchone() == ("0",)
            shop.query(str(refusal.value).partition(remedy)[2].replace("that role", f'"{queue}"'))
        app.publish(URN, {}, connection=db)
        db.commit()
    assert shop.relay(app) == 1


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("SET TRANSACTION READ ONLY", "read-only"), ("SET search_path = tenant", "search_path")],
)
def test_a_refusal_leaves_the_transaction_usable(app, shop, setting, cause):
    with shop.connect() as db:
        db.execute(setting)
        with pytest.raises(ConfigurationError, match=cause):
            app.publish(URN, {}, connection=db)
        db.execute("SELECT 1")


@pytest.mark.parametrize("options", ["-c search_path=tenant,public", "-c role=postgres"])
def test_the_table_is_not_made_in_a_schema_that_a_relay_might_not_see(app, shop, options):
    shop.query("CREATE SCHEMA " + ("tenant" if "tenant" in options else "AUTHORIZATION postgres"))
    with shop.connect(options=options) as db:
        with pytest.raises(ConfigurationError, match=r"search_path.*CREATE TABLE"):
            app.publish(URN, {}, connection=db)
        with shop.store() as store:  # As a relay does when it starts.
            store.create_table()
        app.publish(URN, {}, connection=db)
        db.commit()
    assert shop.relay(app) == 1


def test_making_the_table_neither_hangs_nor_fails_beside_another_transaction(
    app, shop, monkeypatch
):
    with shop.connect() as first, shop.connect() as second, ThreadPoolExecutor(1) as pool:
        app.publish(URN, {"n": 1}, connection=first)
        assert first.execute("SHOW lock_timeout").fetchone() == ("0",)
        second.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        monkeypatch.setattr(table, "_LOCK_TIMEOUT", "10ms")
        with pytest.raises(ConfigurationError, match="lock timeout"):
            app.publish(URN, {}, connection=second)
        monkeypatch.setattr(table, "_LOCK_TIMEOUT", "30s")
        waiting = pool.submit(app.publish, URN, {"n": 2}, connection=second)
        wait_until(lambda: shop.query(f"SELECT pg_blocking_pids({second.info.backend_pid})")[0][0])
        first.commit()
        waiting.result()
        second.commit()
    assert (shop.relay(app), take_all(app)) == (2, [1, 2])


def test_autocommit_and_pipeline_modes(app, shop):
    with shop.connect(autocommit=True) as db:
        app.publish(URN, {"n": 1}, connection=db)
        assert shop.relay(app) == 1
        with db.pipeline(), db.transaction():
            app.publish(URN, {"n": 2}, connection=db)
    assert (shop.relay(app), take_all(app)) == (1, [1, 2])


def test_anything_else_is_told_what_works(app, tmp_path):
    db, engine = sqlite3.connect(":memory:"), sqlalchemy.create_engine("sqlite://")
    async_engine = create_async_engine("sqlite+aiosqlite://")
    pool = asyncpg.Pool.__new__(asyncpg.Pool)
    for wrong in (engine, async_engine, pool, db.cursor(), sessionmaker(), psycopg.connect, "", 0):
        with pytest.raises(ConfigurationError, match=r"cannot be a .*psycopg 3.*asyncpg"):
            app.publish_many(URN, [], connection=wrong)
    with pytest.raises(ConfigurationError, match="AsyncSession, which is async, so await apublish"):
        app.publish(URN, {}, connection=AsyncSession(async_engine))
    with pytest.raises(ConfigurationError, match="no single database"):
        app.publish(URN, {}, connection=Session())
    with pytest.raises(ConfigurationError, match="belong both"), app.transaction():
        app.publish(URN, {}, connection=db)
    db.close()
    assert app.stats().ready == 0


def test_no_other_driver_is_imported():
    program = """if True:
        import sqlite3, sys, babelqueue
        app = babelqueue.BabelQueue("memory://")
        app.publish("urn:a", {})
        assert not {"babelqueue.outbox", "babelqueue.publishing.connections"} & set(sys.modules)
        app.publish("urn:a", {}, connection=sqlite3.connect(":memory:"))
        assert not {"psycopg", "asyncpg", "sqlalchemy", "django", "asyncio"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
