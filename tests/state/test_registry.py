import subprocess
import sys

import pytest
from msgspec.structs import replace

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.state.base import Key, Put
from babelqueue.state.registry import local_store, store_for
from babelqueue.transports.registry import transport_for
from babelqueue.worker.crash_counts import ReceiveCounts

FORKING = """
import os, sys
from babelqueue.state.base import Add, Key
from babelqueue.state.registry import store_for
store, keys = store_for(sys.argv[1]), [Key("c", f"{sys.argv[2]}{n}") for n in range(2)]
count = lambda: store.commit([[Add(key, 1, 60)] for key in keys])
count()
child = os.fork()
for _ in range(50):
    count()
if child:
    assert os.wait()[1] == 0
    assert [record.value for record in store.get(keys)] == [b"101", b"101"]
"""
UNUSED = """
import sys
from babelqueue import BabelQueue
with BabelQueue("memory://") as app:
    app.register("urn:x", lambda data: None)
    app.publish("urn:x", {})
    assert "babelqueue.state.sqlite" not in sys.modules  # Only a worker always uses the store.
    assert app.consume(max_messages=1) == 1
assert not {"redis", "platformdirs"} & set(sys.modules)
"""


def are_one_store(first, second, name):
    (outcome,) = first.commit([[Put(Key("c", name), b"", 60)]])
    return second.get([Key("c", name)]) == outcome.records


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "postgres"])
@pytest.mark.parametrize("given", ["broker", "transport", "state", "environment", "object"])
def test_an_app_finds_its_store(url_of, kind, given, queue, monkeypatch):
    url = url_of(kind) + "?retry_after=5"
    monkeypatch.setenv("BABELQUEUE_STATE_URL", url if given == "environment" else " ")
    options = {
        "broker": {"broker_url": url},
        "transport": {"transport": transport_for(url)},
        "state": {"state": url},
        "object": {"state": store_for(url)},
    }.get(given, {})
    with BabelQueue(**{"broker_url": "memory://"} | options) as app, store_for(url) as other:
        assert are_one_store(app._store(), other, queue)


def test_the_argument_wins_over_the_environment(url_of, monkeypatch):
    monkeypatch.setenv("BABELQUEUE_STATE_URL", url := url_of("sqlite"))
    with BabelQueue("memory://", state="memory://") as app, store_for(url) as other:
        assert not are_one_store(app._store(), other, "a")


def test_another_broker_has_no_store():
    assert BabelQueue("amqp://127.0.0.1")._store() is None


@pytest.mark.parametrize("url", ["", "state.db", "amqp://u:hunter2@h", "sqlite://?x=1", 7])
def test_a_wrong_url_is_refused_at_start_up(url):
    with pytest.raises(ConfigurationError, match="URL") as raised:
        BabelQueue("memory://", state=url)
    assert "hunter2" not in str(raised.value)


def test_a_producer_that_uses_no_state_imports_and_creates_no_store(tmp_path):
    subprocess.run([sys.executable, "-c", UNUSED], check=True)
    BabelQueue("memory://", state=f"sqlite:///{tmp_path}/state.db").close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "postgres"])
def test_a_forked_child_shares_the_store_with_its_parent(url_of, kind, queue):
    subprocess.run([sys.executable, "-c", FORKING, url_of(kind), queue], check=True)


def test_the_local_store_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "odd ?#%41 name"))
    with local_store() as store:
        assert are_one_store(store, local_store(), "a")
        modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*/*")}
    assert modes == dict.fromkeys(["state.db", "state.db-wal", "state.db-shm"], 0o600)


def test_a_state_folder_that_cannot_be_written_is_a_typed_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(TransportError, match="state="):
        local_store()


def test_a_worker_without_a_state_folder_warns_and_still_runs_a_suspect(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    # The embedded queue stands in for SQS, but has no receive counts to correct.
    monkeypatch.setattr(ReceiveCounts, "correct", lambda self, reserved: None)
    with BabelQueue("memory://") as app:
        app.transport.backend = None
        app.transport.traits = replace(app.transport.traits, counts_receives=True)
        app.register("urn:x", lambda data: None, max_attempts=1)
        app.publish("urn:x", {})
        expired_often = "UPDATE messages SET lapses = 9"
        app.transport._database.write(lambda db: db.execute(expired_often))
        assert app.consume(max_messages=1) == 1
        assert app.stats().dead == 0
    assert "cannot create the local state file" in caplog.text
