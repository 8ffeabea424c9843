"""Outbox rows and durable retries, which one version writes and the other carries on with."""

import pytest

from tests.upgrade.release import NEW, OLD, python

pytestmark = pytest.mark.parametrize(
    ("writer", "reader"), [(OLD, NEW), (NEW, OLD)], ids=["upgrade", "rollback"]
)

OUTBOX = """
import sqlite3, sys, psycopg
from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.outbox import Outbox, OutboxRelay, PostgresOutboxStore, SqliteOutboxStore

role, url, table = sys.argv[1:]
is_postgres = url.startswith("postgres")
db = (psycopg if is_postgres else sqlite3).connect(url)
store = (PostgresOutboxStore if is_postgres else SqliteOutboxStore)(db, table=table)
if role == "write":
    store.create_table()
    for n in range(3):
        Outbox(store).write(EnvelopeCodec.make("urn:x", {"n": 2**63 + n}, queue="orders"))
    db.commit()
else:
    app = BabelQueue("memory://", queue="orders")
    OutboxRelay(app.transport, store).drain()
    app.register("urn:x", lambda data: print(data["n"] - 2**63))
    app.run(burst=True, timeout=0.01)
"""

RETRY = """
import os
from babelqueue.retries import RetriesExhausted, RetryStore, durable_retry

@durable_retry(key="upload", store=RetryStore("sqlite:///jobs.db"), max_attempts=3)
def upload():
    print("ran", flush=True)
    os._exit(0)

try:
    upload()
except RetriesExhausted as error:
    print("exhausted after", error.attempts)
"""


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_outbox_rows_are_relayed_once(writer, reader, database, server_url, queue, tmp_path):
    where = server_url("postgres") if database == "postgres" else tmp_path / "shop.db", queue
    for version in writer, reader:
        python(version, "-c", OUTBOX, "write", *where)
    assert python(reader, "-c", OUTBOX, "relay", *where).split() == ["0", "1", "2"] * 2
    assert python(writer, "-c", OUTBOX, "relay", *where) == ""


def test_attempts_that_killed_either_version_add_up(writer, reader, tmp_path):
    runs = [python(version, "-c", RETRY, cwd=tmp_path) for version in (writer, reader) * 2]
    assert runs == ["ran\n"] * 3 + ["exhausted after 3\n"]
