"""Creating, migrating and being allowed to use the schema."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from babelqueue.backends.postgres import schema as schemas
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.redrive import redrive
from babelqueue.state.base import Add, Key, Put
from babelqueue.state.registry import store_for
from tests.docs.pages import ROOT, blocks_of
from tests.support import wait_until

FILES = Path(__file__).with_name("files")


@pytest.fixture
def role_url(admin, url, schema):
    """Of a role that has been granted nothing, and is named like the schema."""
    admin.execute(f"CREATE ROLE {schema} LOGIN")
    return url.replace("postgres@", f"{schema}@")


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Makes this release one whose format has a further step."""

    def add_step(statements):
        (step := tmp_path / "step.sql").write_text(statements)
        monkeypatch.setattr(schemas, "MIGRATIONS", [*released, str(step)])

    released = schemas.MIGRATIONS
    return add_step


def version_of(admin, schema):
    return admin.execute(f"SELECT version FROM {schema}.format").fetchone()[0]


def test_two_schemas_are_two_queues(server, schema, open_app):
    one, other = (open_app(f"{server}?schema={schema}-{name}") for name in "Aa")
    one.publish("urn:x", {})
    assert (one.stats().ready, other.stats().ready) == (1, 0)


def test_many_first_users_create_it_once(url, open_app):
    apps = [open_app(url) for _ in range(6)]
    with ThreadPoolExecutor(len(apps)) as pool:
        list(pool.map(lambda app: app.publish("urn:x", {}), apps))
    assert apps[0].stats().ready == len(apps)


def test_a_dropped_schema_is_created_again(app, admin, schema):
    app.publish("urn:x", {})
    admin.execute(f"DROP SCHEMA {schema} CASCADE")
    app.publish("urn:x", {})
    assert app.stats().ready == 1


def test_another_programs_tables_are_left_alone(app, admin, schema):
    admin.execute(f"CREATE SCHEMA {schema} CREATE TABLE messages (text text)")
    with pytest.raises(ConfigurationError, match="another program's"):
        app.publish("urn:x", {})
    tables = admin.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
    assert tables.fetchall() == [("messages",)]


def test_a_newer_format_is_refused_naming_both_versions(app, url, open_app, admin, schema):
    app.publish("urn:x", {})
    ours = version_of(admin, schema)
    admin.execute(f"UPDATE {schema}.format SET version = 99")
    with pytest.raises(ConfigurationError, match=f"version 99.* version {ours};"):
        open_app(url).publish("urn:x", {})
    with pytest.raises(ConfigurationError, match=f"version 99.* version {ours};"):
        store_for(url).now()
    assert (version_of(admin, schema), app.stats().ready) == (99, 1)


def test_a_migration_is_applied_whole_or_not_at_all(
    app, url, open_app, admin, schema, next_release
):
    message_id = app.publish("urn:x", {})
    before = version_of(admin, schema)
    step = "ALTER TABLE {schema}.workers ADD COLUMN added integer;"
    next_release(f"{step} SELECT 1 / 0;")
    with pytest.raises(TransportError, match="division by zero"):
        open_app(url).stats()
    assert version_of(admin, schema) == before
    next_release(step)
    with open_app(url).receive() as message:
        assert message.meta["id"] == message_id
    assert version_of(admin, schema) == before + 1
    admin.execute(f"SELECT added FROM {schema}.workers")


def test_a_role_that_may_not_create_or_use_it_is_told_what_to_do(app, role_url, open_app):
    with pytest.raises(ConfigurationError, match=r"is not set up.*babelqueue setup"):
        open_app(role_url).publish("urn:x", {})
    app.stats()
    with pytest.raises(TransportError, match=r"permission denied.*docs/brokers/postgresql\.md"):
        open_app(role_url).publish("urn:x", {})


def test_a_role_may_create_the_tables_in_a_schema_that_it_owns(role_url, open_app, admin, schema):
    admin.execute(f"CREATE SCHEMA AUTHORIZATION {schema}")
    assert open_app(role_url).stats().ready == 0


def test_the_documented_grants_are_enough(app, role_url, open_app, start_worker, admin, schema):
    def act(worker, data):
        if data["n"] == "bad":
            raise ValueError
        if data["n"] == "first":
            with worker.transaction(ack=True):
                worker.publish("urn:x", {"n": "second"}, key="k", delay=0.01)

    app.stats()
    page = blocks_of((ROOT / "docs/brokers/postgresql.md").read_text())
    (grants,) = [block.text for block in page if block.text.startswith("GRANT")]
    admin.execute(re.sub(r"\b(babelqueue|shop)\b", schema, grants))

    limited = open_app(role_url, max_pending=10)
    limited.publish("urn:x", {"n": "first"}, id="a", dedupe_key="a", priority=1, ttl=600)
    limited.publish("urn:x", {"n": "bad"})
    handled = start_worker(role_url, before=act)
    wait_until(lambda: handled == ["first", "second"] and limited.stats().dead)
    assert redrive(limited.transport, "default.dlq", to_queue="other").redriven == 1
    assert limited.storage.workers() and limited.storage.messages("other")
    assert limited.transport.admin.purge("other") == 1
    limited.storage.maintain(keep_dead=0, keep_retries=0)
    with store_for(role_url) as store:
        store.commit([[Put(Key("c", "a", "p"), b"", 60), Add(Key("c", "b", "p"), 1, 60)]])
        assert list(store.scan("c", "p").records) == ["a", "b"]


@pytest.mark.parametrize("version", range(1, len(schemas.MIGRATIONS) + 1))
def test_a_dump_of_each_format_version_opens_whole(app, url, admin, schema, version):
    admin.execute((FILES / f"version-{version}.sql").read_text().replace("stored_queue", schema))
    found = {
        message.id: (queue, message.state, message.attempts, message.last_error, message.headers)
        for queue in app.storage.queues()
        for message in app.storage.messages(queue)
    }
    assert found == {
        "finished": ("orders", "finished", 0, None, {}),
        "dead": ("orders.dlq", "ready", 1, "declined", {}),
        "abandoned": ("orders", "in_flight", 0, None, {}),
        "first": ("orders", "ready", 0, None, {"tenant": "acme"}),
        "second": ("orders", "ready", 0, None, {}),
        "urgent": ("orders", "ready", 0, None, {}),
        "delayed": ("orders", "delayed", 0, None, {}),
        "expired": ("orders", "expired", 0, None, {}),
    }
    assert app.publish("urn:x", {}, queue="orders", dedupe_key="only") == "delayed"
    seen = []
    app.register("urn:x", lambda data, meta: seen.append((meta["id"], data)))
    app.run("orders", max_messages=4)
    assert seen == [(name, {"n": 2**63}) for name in ("urgent", "abandoned", "first", "second")]
    with store_for(url) as store:
        assert store.get([Key("notes", "plain")])[0].value == b"\0kept"
        assert store.scan("notes", "märz").records["listed"].value == b"7"


def test_a_new_schema_equals_the_newest_dump(app, admin, schema):
    """So a change to a table or a function fails here until it has a migration and a dump."""

    def definitions(name):
        rows = admin.execute(
            """SELECT pg_get_functiondef(oid) FROM pg_proc
            WHERE pronamespace = %(s)s::text::regnamespace
            UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = %(s)s
            UNION ALL SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable)
            FROM information_schema.columns WHERE table_schema = %(s)s""",
            {"s": name},
        )
        return {text.replace(name, "") for (text,) in rows}

    app.stats()
    dump = (FILES / f"version-{len(schemas.MIGRATIONS)}.sql").read_text()
    admin.execute(dump.replace("stored_queue", f"{schema}_dumped"))
    assert definitions(schema) == definitions(f"{schema}_dumped")
