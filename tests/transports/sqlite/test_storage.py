import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import asdict

from babelqueue import BabelQueue
from babelqueue.backends.sqlite.schema import MIGRATIONS
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError
from tests.support import wait_until


def test_messages_are_listed_by_state_and_paged(url):
    app = BabelQueue(f"{url}?keep_finished=600")
    finished, held, *ready = app.publish_many("urn:x", [{}] * 7)
    delayed = app.publish("urn:x", {}, delay=600)
    with app.receive():
        pass
    with app.receive():
        for state, ids in {
            "finished": [finished],
            "in_flight": [held],
            "delayed": [delayed],
        }.items():
            assert [message.id for message in app.storage.messages("default", state)] == ids
        first = app.storage.messages("default", "ready", limit=3)
        rest = app.storage.messages("default", "ready", after=first[-1].position)
        assert [message.id for message in first + rest] == ready
        stats = app.stats()
        assert (stats.ready, stats.delayed, stats.in_flight) == (5, 1, 1)
        assert 0 < stats.oldest_age < 600


def test_a_message_keeps_its_last_error_and_names_its_holder(app):
    message_id = app.publish("urn:x", {"secret": 1})
    with pytest.raises(OSError), app.receive():
        raise OSError("no route")
    with app.receive() as message:
        held = app.storage.inspect("default", message_id)
        message.release(delay=600)
    assert (held.state, held.attempts, held.last_error) == ("in_flight", 1, "no route")
    assert held.holder.endswith(f":{os.getpid()}")
    waiting = app.storage.inspect("default", message_id)
    assert (waiting.state, waiting.holder, waiting.last_error) == ("delayed", None, "no route")
    assert "secret" not in repr(waiting)


def test_deleting_frees_the_key_and_an_unknown_id_is_an_error(app):
    first = app.publish("urn:x", {}, key="k", delay=600)
    second = app.publish("urn:x", {"mentions": first}, key="k")
    app.storage.delete("default", first)
    with pytest.raises(MessageNotFoundError):
        app.storage.delete("default", first)
    assert second in app.transport.pop("default", 0).body


def test_workers_are_listed_until_they_close_or_go_quiet(app, url):
    quiet = BabelQueue(f"{url}?retry_after=0.05")
    quiet.transport.pop("a", 0)
    app.transport.pop("b", 0)
    wait_until(
        lambda: [(w.queue, w.alive) for w in app.storage.workers()] == [("a", False), ("b", True)]
    )
    app.close()
    assert [worker.queue for worker in app.storage.workers()] == ["a"]


def test_closing_does_not_raise_while_another_connection_writes(app, path):
    app.transport.pop("default", 0)
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        app.close()
    assert app.storage.check_integrity() == []


def test_maintain_does_what_its_dry_run_said_and_keeps_dead_letters_by_default(url, path):
    app = BabelQueue(f"{url}?keep_finished=0.01")
    app.publish_many("urn:x", [{}] * 2)
    with app.receive() as first, app.receive():
        first.dead_letter("no")
    app.publish("urn:x", {}, queue="abandoned")
    BabelQueue(f"{url}?retry_after=0.01").transport.pop("abandoned", 0)
    with app.transaction():
        app.publish_many("urn:x", [{"text": "x" * 2000}] * 3000, ttl=0.01)
    wait_until(lambda: app.stats().expired == 3000)

    def maintain(**options):
        report = asdict(app.storage.maintain(**options))
        return {name: count for name, count in report.items() if count and name != "freed_bytes"}

    expected = {"reclaimed": 1, "expired": 3000, "removed_finished": 1, "removed_workers": 1}
    assert maintain(dry_run=True) == maintain() == expected
    assert (app.stats().dead, app.stats("abandoned").ready) == (1, 1)
    size, retention = path.stat().st_size, {"keep_dead": 0, "keep_expired": 0}
    expected = {"removed_expired": 3000, "removed_dead": 1}
    assert maintain(dry_run=True, **retention) == maintain(**retention) == expected
    assert path.stat().st_size < size / 10
    assert maintain(**retention) == {}


@pytest.mark.parametrize("source", ["file", "memory"])
def test_a_backup_is_a_working_queue_and_overwrites_nothing(url, tmp_path, source):
    app, target = BabelQueue(url if source == "file" else "memory://"), tmp_path / "copy.db"
    message_id = app.publish("urn:x", {})
    app.storage.backup(target)
    with pytest.raises(ConfigurationError, match="exists already"):
        app.storage.backup(target)
    assert message_id in BabelQueue(f"sqlite:///{target}").transport.pop("default", 0).body


def test_the_integrity_check_finds_damage(app, path):
    app.publish_many("urn:x", [{}] * 3, queue="findable")
    app.close()
    path.write_bytes(path.read_bytes().replace(b"findable", b"FINDABLE", 1))
    assert app.storage.check_integrity() != []


def test_durability_is_read_back_from_the_connection(url):
    urls = [url, f"{url}?synchronous=normal", "memory://"]
    survives = [BabelQueue(each).storage.durability().survives_power_loss for each in urls]
    assert survives == [True, False, False]


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_file_of_each_format_version_opens_whole(app, path, version):
    shutil.copy(Path(__file__).with_name("files") / f"version-{version}.db", path)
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
    assert app.storage.check_integrity() == []
