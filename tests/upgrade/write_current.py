"""Writes the formats that are new since 0.1.0: `python -m tests.upgrade.write_current NAME`.

The folder `files/NAME` is never written again. When a format changes, write another beside it.
"""

import json
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from babelqueue import BabelQueue, ConcurrencyLimit, RateLimit
from babelqueue.admin.history import read_history
from babelqueue.admin.workers import list_workers
from babelqueue.idempotency import RedisStore, SqliteStore, wrap
from babelqueue.retries import RetryStore
from babelqueue.transports.kafka import commit_metadata
from babelqueue.transports.kafka.commit_metadata import Span, Unsettled
from tests.servers.redis import RedisServer
from tests.state.released.write import write_retries
from tests.support import wait_until
from tests.upgrade import redis_dump
from tests.upgrade.release import NEW, ROOT, python
from tests.upgrade.write_released import URN, data_of

LIMITS = [RateLimit("1/d", name="bank"), ConcurrencyLimit(1, name="bank")]
UNSETTLED = Unsettled(
    2_000,
    [Span(0, 1, 6, 2, 1_800_000_000_000), *(Span(at, at + 1, 1) for at in range(2, 800, 2))],
    {0: 2},
)
"""More spans than are listed, so that the rest are compressed."""


def claims_at(url):
    return (RedisStore if url.startswith("redis") else SqliteStore)(url)


def django_site(folder, *arguments):
    program = f"import sys; sys.path.append({str(ROOT)!r}); import tests.upgrade.django_site as it"
    return json.loads(python(NEW, "-c", f"{program}; it.main()", *arguments, cwd=folder))


def write_state(url, save):
    """Calls `save` while a worker is running a job."""
    saved = threading.Event()
    app = BabelQueue(url, queue="orders")
    app.register("urn:export", lambda data: {"rows": 5}, track=True)
    app.register("urn:charge", lambda data: None, limits=LIMITS)
    app.register("urn:member", lambda data: None)
    app.register("urn:slow", lambda data: saved.wait())
    app.schedule("nightly", "urn:report", {"kind": "sales"}, cron="30 2 * * *", tz="Europe/Berlin")
    app.pause("mail")
    with claims_at(url) as claims, RetryStore(url) as retries:
        wrap(claims, lambda data: 7, keep_result=True)({}, {"id": "charged", "queue": "first"})
        write_retries(retries)
    job = app.publish("urn:export", {})
    app.publish("urn:charge", {})
    with app.batch(then="urn:then", data={"n": 3}, queue="later") as batch:
        batch.add("urn:member", {})
        batch.add("urn:member", {}, queue="later")
    for n in 1, 2:
        app.publish("urn:reindex", {"n": n}, queue="later", debounce_key="product")
    app.publish("urn:slow", {})
    (worker := threading.Thread(target=app.run, kwargs={"handle_signals": False})).start()
    wait_until(lambda: read_history(app).totals.handled == 3 and list_workers(app)[0].running)
    save()
    facts = {"at": time.time(), "job": job, "batch": batch.id}
    saved.set()
    app.stop()
    worker.join()
    return facts


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as db:
        db.execute("VACUUM INTO ?", [str(target)])


def write_outbox(path):
    with BabelQueue("memory://", queue="orders") as app, closing(sqlite3.connect(path)) as db, db:
        db.execute("BEGIN")
        options = {"headers": {"tenant": "acme"}, "key": "k", "priority": 3, "delay": 1}
        app.publish(URN, data_of("saved"), connection=db, **options)


def main(name):
    (folder := Path(__file__).with_name("files") / name).mkdir()
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as server:
        facts = {
            "sqlite": write_state(
                f"sqlite:///{scratch}/state.db",
                lambda: copy_database(f"{scratch}/state.db", folder / "state.db"),
            ),
            "redis": write_state(
                server.url, lambda: redis_dump.dump(server.url, folder / "redis.json")
            ),
            "tasks": django_site(scratch, "write"),
            "kafka": commit_metadata.encode(UNSETTLED, commit_metadata.MAX_METADATA),
        }
        for file in "django.db", "tasks.db":
            copy_database(f"{scratch}/{file}", folder / file)
    write_outbox(folder / "outbox.db")
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
