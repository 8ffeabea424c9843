import re
from pathlib import Path

import pytest
import redis

from babelqueue.backends.redis.connections import DirectConnection
from babelqueue.exceptions import TransportError
from babelqueue.idempotency import RedisStore, wrap
from babelqueue.idempotency.shared import Claim
from babelqueue.state.base import Add, Delete, Key, Put
from babelqueue.state.registry import store_for
from tests.servers.redis_node import Node
from tests.support import wait_until

MANUAL = Path(__file__).parents[2] / "docs/operating/state.md"
KEYS = [Key("c", str(number)) for number in range(300)]


@pytest.fixture
def server(tmp_path):
    with Node(tmp_path) as running:
        yield running


def as_user(url):
    return url.replace("//", "//babelqueue:PASSWORD@")


def count_all(store, keys):
    outcomes = store.commit([[Add(key, 1, 60)] for key in keys])
    assert [outcome.records[0] for outcome in outcomes] == store.get(keys)
    return {int(outcome.records[0].value) for outcome in outcomes}


def test_expired_records_leave_nothing_behind(server):
    with store_for(server.url) as store:
        store.commit([[Put(Key("c", "a", partition), b"", 0.01)] for partition in ("", "p")])
        wait_until(lambda: not server.client.keys())


def test_a_partition_that_stays_in_use_forgets_its_expired_names(server):
    def index_sizes():
        store.commit([[Put(Key("c", "kept", "p"), b"", 60)]])
        return [server.client.zcard(name) for name in server.client.keys("*#*")]

    with store_for(server.url) as store:
        store.commit([[Put(key._replace(partition="p"), b"", 0.01)] for key in KEYS])
        wait_until(lambda: index_sizes() == [1, 1])


@pytest.mark.parametrize("kind", ["server", "cluster"])
def test_the_documented_permissions_suffice(request, kind):
    running = request.getfixturevalue(kind)
    rule = re.search(r"^ACL SETUSER .*?(?=\n```)", MANUAL.read_text(), re.M | re.S)[0]
    rule += " on >PASSWORD" + (" +cluster|slots +asking" if kind == "cluster" else "")
    for node in getattr(running, "nodes", [running]):
        node.client.execute_command(*rule.split())
        node.client.script_flush()
    with store_for(as_user(running.url)) as store:
        keys = [Key("permitted", "a"), Key("permitted", "a", "p"), Key("permitted", "b", "p")]
        assert count_all(store, keys) == {1}
        store.commit([[Delete(keys[1])]])
        assert list(store.scan("permitted", "p").records) == ["b"]
        assert store.now()


def test_the_documented_permissions_of_an_idempotency_store_suffice(server):
    rule = "babelqueue on >PASSWORD ~babelqueue:idempotency:* +eval +get +set +pexpire +del"
    server.client.execute_command("ACL", "SETUSER", *rule.split())
    with RedisStore(as_user(server.url)) as store:
        wrap(store, lambda data: 7, keep_result=True)({}, {"id": "a"})
        store.prolong("a")
        assert store.result("a") == 7
        store.forget("a")
        assert not store.seen("a")


def test_a_failure_is_typed_and_hides_the_password(server):
    with store_for(as_user(server.url)) as store, pytest.raises(TransportError) as raised:
        store.get(KEYS)
    assert "PASSWORD" not in str(raised.value)


@pytest.mark.parametrize(("kind", "nodes"), [("redis", 1), ("cluster", 3)])
def test_a_batch_takes_one_round_trip_for_each_node(url_of, kind, nodes, queue, monkeypatch):
    keys = [key._replace(name=queue + key.name) for key in KEYS]
    with store_for(url_of(kind)) as store:
        count_all(store, keys)  # Connects, and loads the script.
        sent, send = [], redis.Connection.send_packed_command
        monkeypatch.setattr(
            redis.Connection, "send_packed_command", lambda *a, **k: sent.append(1) or send(*a, **k)
        )
        assert count_all(store, keys) == {2}
    assert len(sent) == 2 * nodes


def test_a_batch_is_applied_once_while_a_slot_moves_and_after(cluster):
    with store_for(cluster.url) as store:
        assert count_all(store, KEYS) == {1}
        with cluster.migrating("new"), cluster.migrating("7"):
            assert count_all(store, [*KEYS, Key("c", "new")]) == {1, 2}
        assert count_all(store, [*KEYS, Key("c", "new")]) == {2, 3}


def test_an_interrupted_batch_leaves_no_reply_for_the_next_call(cluster, monkeypatch):
    def interrupt(connection):
        raise KeyboardInterrupt

    keys = [key._replace(collection="interrupted") for key in KEYS]
    with store_for(cluster.url) as store:
        store.commit([[Put(key, key.name.encode(), 60)] for key in keys])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(DirectConnection, "receive", interrupt)
            store.get(keys[::-1])
        assert [record.value.decode() for record in store.get(keys)] == [k.name for k in keys]


def test_a_batch_of_idempotency_claims_is_spread_over_a_cluster(cluster, queue):
    claims = [Claim(str(n), f"holder{n}") for n in range(20)]
    with RedisStore(cluster.url, key_prefix=f"{queue}:") as store:
        store.remember("7")
        store.claim("8", "rival")
        store.claim_all(claims)
        assert [claim.key for claim in claims if claim.finished] == ["7"]
        assert [claim.key for claim in claims if not claim.written] == ["7", "8"]
        for claim in claims[:10]:
            claim.outcome = claim.key.encode()
        store.end_all(claims)
        assert [n for n in range(20) if store.seen(str(n))] == [*range(8), 9]
        assert (store.result("9"), store.claim("10", "next")) == (9, None)
