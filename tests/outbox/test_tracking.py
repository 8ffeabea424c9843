"""The status of a tracked job that is published with `connection=`."""

import asyncio
import time

import pytest

from babelqueue import BabelQueue
from tests.outbox.drivers import KINDS, hold
from tests.outbox.tools import URN

pytestmark = pytest.mark.usefixtures("patient_with_the_store")

both_dialects = pytest.mark.parametrize("shop", ["sqlite", "postgresql"], indirect=True)
sqlite = pytest.mark.parametrize("shop", ["sqlite"], indirect=True)


def state_of(app, message_id):
    return app.job_handle(message_id).status().state


@pytest.mark.parametrize(("kind", "shop"), [(each, each) for each in KINDS], indirect=["shop"])
def test_the_queued_record_commits_or_rolls_back_with_its_message(shop, kind):
    async def main():
        async with hold(kind, shop.url) as held:
            undone = await held.publish(app, URN, {}, track=True)  # The store is yet to be used.
            await held.end("rollback")
            ids = await held.publish_many(app, URN, [{}, {}], track=True, ttl=60)
            ids.append(await held.publish(app, URN, {}, track=True, id="own"))
            untracked = await held.publish(app, URN, {})
            await held.end("commit")
            return [undone, untracked, *ids]

    with BabelQueue(shop.url) as app:
        states = [state_of(app, id) for id in asyncio.run(main())]
    assert states == ["unknown"] * 2 + ["queued"] * 3


@both_dialects
def test_a_reused_id_replaces_an_older_record_and_a_duplicate_replaces_none(shop):
    with BabelQueue(shop.url) as app, shop.connect() as db:
        job = app.job(URN, track=True)(lambda data: data["n"])
        first = job.enqueue({"n": 1}, id="own")
        app.run(burst=True)
        job.enqueue({"n": 2}, id="own", connection=db)
        assert first.result(0) == 1  # Nobody else sees the new record yet, or waits for it.
        db.commit()
        queued = first.status()
        assert queued.state == "queued"
        time.sleep(0.002)
        job.enqueue({"n": 3}, id="own", on_conflict="ignore", connection=db)
        db.commit()
        assert first.status() == queued


@both_dialects
def test_a_worker_that_was_quicker_keeps_its_record(shop):
    autocommit = {"autocommit": True} if shop.is_postgres else {"isolation_level": None}
    with BabelQueue(shop.url) as app, shop.connect(**autocommit) as db:
        job = app.job(URN, track=True)(lambda data: "done")
        features = app.features.require("this test")
        inserted = features.inserted

        def after_a_run(messages):
            assert app.run(burst=True) == 1
            return inserted(messages)

        features.inserted = after_a_run
        assert job.enqueue({}, connection=db).result(0) == "done"
        assert job.enqueue({}, id="own", connection=db).result(0) == "done"


@both_dialects
def test_a_store_that_names_the_brokers_database_shares_the_transaction(shop):
    state = f"{shop.url}{'&' if '?' in shop.url else '?'}retry_after=5"
    with BabelQueue(shop.url, state=state) as app, shop.connect() as db:
        undone = app.publish(URN, {}, track=True, connection=db)
        db.rollback()
        kept = app.publish(URN, {}, track=True, connection=db)
        db.commit()
        assert [state_of(app, undone), state_of(app, kept)] == ["unknown", "queued"]


@sqlite
def test_a_store_in_another_database_is_told_nothing_before_the_commit(shop, tmp_path):
    with BabelQueue(shop.url, state=f"sqlite:///{tmp_path}/state.db") as app, shop.connect() as db:
        assert state_of(app, app.publish(URN, {}, track=True, connection=db)) == "unknown"


@sqlite
def test_a_relay_without_the_handlers_records_the_jobs_that_are_tracked(shop, tmp_path):
    url = f"sqlite:///{tmp_path}/queue.db"
    with BabelQueue(url) as app, BabelQueue(url) as relay, shop.connect() as db:
        app.register(URN, print, track=True)
        ids = [
            app.publish(URN, {}, connection=db),
            app.publish("urn:other", {}, track=True, connection=db),
            app.publish("urn:other", {}, connection=db),
        ]
        db.commit()
        assert {state_of(app, id) for id in ids} == {"unknown"}
        assert shop.relay(relay) == 3
        assert [state_of(app, id) for id in ids] == ["queued", "queued", "unknown"]


@sqlite
@pytest.mark.parametrize("broker_file", ["shop.db", "queue.db"], ids=["direct", "outbox"])
def test_a_debounced_message_in_a_transaction_supersedes_none(shop, tmp_path, broker_file):
    ran = []
    with BabelQueue(f"sqlite:///{tmp_path}/{broker_file}") as app, shop.connect() as db:
        app.register(URN, lambda data: ran.append(data["n"]), track=True)
        app.publish(URN, {"n": "first"}, debounce_key="k")
        app.publish(URN, {"n": "undone"}, debounce_key="k", connection=db)
        db.rollback()
        app.publish(URN, {"n": "older"}, debounce_key="other", connection=db)
        db.commit()
        app.publish(URN, {"n": "newer"}, debounce_key="other")
        if shop.has_outbox():
            shop.relay(app)
        app.run(burst=True)
    assert {"first", "newer"} <= set(ran) and "undone" not in ran
