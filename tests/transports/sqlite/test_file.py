import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from babelqueue import BabelQueue
from babelqueue.backends.sqlite import schema, wal
from babelqueue.exceptions import BusyError, ConfigurationError, TransportError


def query(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://jobs.db",
        "sqlite:///:memory:",
        "memory://name",
        "sqlite://?synchronous=off",
        "sqlite://?retry_after=0",
        "sqlite://?retry_aftr=1",
        "jobs.db",
    ],
)
def test_a_wrong_url_is_refused(url):
    with pytest.raises(ConfigurationError, match="URL"):
        BabelQueue(url)


def test_sixteen_processes_share_a_new_file_and_no_message_is_claimed_twice(url):
    program = """
import sys
from babelqueue import BabelQueue
app = BabelQueue(sys.argv[1])
app.register("urn:x", lambda data, meta: print("handled", meta["id"]))
input()
for _ in range(30):
    print("published", app.publish("urn:x", {}))
app.run(burst=True, timeout=0.2)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [
        subprocess.Popen([sys.executable, "-c", program, url], text=True, **pipes)
        for _ in range(16)
    ]
    for process in processes:
        print(file=process.stdin, flush=True)
    ids = {"published": [], "handled": []}
    for process in processes:
        for line in process.communicate()[0].splitlines():
            event, message_id = line.split()
            ids[event].append(message_id)
    assert len(ids["published"]) == 480
    assert sorted(ids["handled"]) == sorted(ids["published"])


def test_a_busy_file_is_a_typed_error_and_nothing_is_written(app, url, path):
    app.publish("urn:x", {})
    with closing(sqlite3.connect(path)) as writer, BabelQueue(f"{url}?busy_timeout=0.05") as other:
        writer.execute("BEGIN IMMEDIATE")
        with pytest.raises(BusyError, match="busy_timeout"):
            other.publish("urn:x", {})
    assert app.stats().ready == 1


def test_a_file_that_is_not_a_database_is_named_and_left_alone(app, path):
    path.write_text("a shopping list\n" * 100)
    app.register("urn:x", lambda data: None)
    for use in (lambda: app.publish("urn:x", {}), lambda: app.transport.pop("q", 0), app.run):
        with pytest.raises(ConfigurationError, match=r"queue\.db: file is not a database"):
            use()
    assert path.read_text() == "a shopping list\n" * 100


def test_another_programs_database_is_left_alone(app, path):
    query(path, "CREATE TABLE customers (name)")
    before = path.read_bytes()
    with pytest.raises(ConfigurationError, match="another program's database"):
        app.publish("urn:x", {})
    assert path.read_bytes() == before


def test_a_file_from_a_newer_release_is_refused_naming_both_versions(app, path):
    app.publish("urn:x", {})
    app.close()
    query(path, "PRAGMA user_version = 99")
    with pytest.raises(ConfigurationError, match=f"version 99.*version {len(schema.MIGRATIONS)}"):
        app.stats()


def test_a_migration_applies_whole_or_not_at_all(app, path, monkeypatch):
    app.publish("urn:x", {})
    app.close()
    released, step = schema.MIGRATIONS, ["CREATE TABLE added (a)"]
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [*step, "DELETE FROM messages", "oops"]])
    with pytest.raises(TransportError, match="oops"):
        app.stats()
    assert query(path, "PRAGMA user_version") == [(len(released),)]
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, step])
    assert app.stats().ready == 1
    assert query(path, "PRAGMA user_version") == [(len(released) + 1,)]


def test_a_publish_after_the_file_was_deleted_goes_to_a_new_one(app, url, path):
    app.publish("urn:x", {})
    path.unlink()
    message_id = app.publish("urn:x", {})
    with BabelQueue(url) as other:
        assert message_id in other.transport.pop("default", 0).body


def test_the_log_stays_bounded_with_a_reader_attached(app, path):
    app.publish("urn:x", {})
    done = threading.Event()

    def read():
        with closing(sqlite3.connect(path)) as reader:
            while not done.is_set():
                reader.execute("SELECT count(*) FROM messages").fetchall()

    reader = threading.Thread(target=read)
    reader.start()
    sizes = []
    for _ in range(300):
        app.publish("urn:x", {"text": "x" * 200_000})
        sizes.append(path.with_name("queue.db-wal").stat().st_size)
    done.set()
    reader.join()
    assert max(sizes) < 5 * wal.LIMIT
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_new_file_and_its_log_are_not_for_other_users(tmp_path):
    folder = tmp_path / "private"
    folder.mkdir()
    with BabelQueue(f"sqlite:///{folder}/new.db") as app:
        app.publish("urn:x", {})
        modes = {path.name: path.stat().st_mode & 0o007 for path in folder.iterdir()}
    assert modes == {"new.db": 0, "new.db-wal": 0, "new.db-shm": 0}


def test_an_sqlite_that_is_too_old_is_named_before_a_file_is_made(url, path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ConfigurationError, match=r"needs SQLite 3\.35 .* has 3\.34\.1"):
        BabelQueue(url).publish("urn:a", {})
    assert not path.exists()
