import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from babelqueue.backends.sqlite.schema import MIGRATIONS
from babelqueue.exceptions import ConfigurationError
from tests.support import wait_until


def test_closing_does_not_raise_while_another_connection_writes(app, path):
    app.transport.pop("default", 0)
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        app.close()
    assert app.storage.check_integrity() == []


def test_maintain_gives_disk_space_back(app, path):
    app.publish_many("urn:x", [{"text": "x" * 2000}] * 3000, ttl=0.01)
    wait_until(lambda: app.stats().expired == 3000)
    app.storage.maintain()
    size = path.stat().st_size
    assert app.storage.maintain(keep_expired=0).freed_bytes > size / 2
    assert path.stat().st_size < size / 10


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
