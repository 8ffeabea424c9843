"""What is stored, whose clock counts, and transactions that overlap."""

import enum
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import LeaseLostError
from babelqueue.retries import RetryStore, durable_retry
from tests.support import wait_until

EVERY_BYTE = bytes(range(256))


class Names(enum.StrEnum):
    ODD = "o'dd \"{na,me}\\ é%s $1"


@pytest.mark.parametrize("body", [b"", EVERY_BYTE, EVERY_BYTE * 5000], ids=len)
@pytest.mark.parametrize("key", [None, b"\0\xff" * 3000], ids=["plain", "keyed"])
def test_bytes_survive_a_retry_and_a_dead_letter(app, body, key):
    def message(queue):
        return Outgoing(queue, body, summarize(body), headers={"h": "\0\\é"}, key=key)

    def take(queue):
        consumer = app.transport.open(queue)
        (held,) = consumer.reserve(5, 0)
        assert (held.body, held.headers, held.key) == (body, {"h": "\0\\é"}, key)
        return consumer, held

    app.transport.send([message(Names.ODD)])
    for action, queue in ((Action.RETRY, Names.ODD), (Action.DEAD_LETTER, f"{Names.ODD}.dlq")):
        consumer, held = take(Names.ODD)
        assert consumer.settle([Settlement(action, held, message(queue), error="\0")]) == []
    take(queue)
    assert app.storage.messages(queue)[0].last_error == "\0"


@pytest.mark.parametrize("skew", [-86_400, 86_400])
def test_delays_leases_and_expiry_go_by_the_servers_clock(app, url, open_app, monkeypatch, skew):
    app.publish("urn:x", {"n": "held"})
    assert app.transport.pop("default", 0)
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + skew)
    app.publish("urn:x", {"n": "late"}, delay=3600)
    app.publish("urn:x", {"n": "soon"}, delay=0.05, ttl=3600)
    consumer = open_app(url).transport.open("default")
    (soon,) = consumer.reserve(5, 30)
    assert b"soon" in soon.body
    assert soon.expires_at == pytest.approx(time.time() + 3600, abs=60)
    assert consumer.reserve(5, 0) == []
    (late,) = app.storage.messages("default", "delayed")
    assert late.due_at == pytest.approx(real_time() + 3600, abs=60)


def test_an_ack_that_waits_for_a_reclaim_changes_nothing(app, server, schema, backends):
    app.publish("urn:x", {})
    consumer = app.transport.open("default")
    (held,) = consumer.reserve(1, 0)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(server) as other:
        other.execute(f"SELECT {schema}.reclaim('default', %s)", [2**62])
        ack = pool.submit(consumer.settle, [Settlement(Action.ACK, held)])
        blocked = "SELECT FROM pg_locks WHERE NOT granted AND pid = ANY(%s)"
        wait_until(lambda: other.execute(blocked, [list(backends())]).rowcount)
    assert [type(failure.error) for failure in ack.result()] == [LeaseLostError]
    assert app.stats().ready == 1


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"delay": 0.01}])
def test_a_message_that_commits_after_later_ones_is_handled(
    app, url, server, start_worker, options
):
    app.stats()
    handled = start_worker(url)
    with psycopg.connect(server) as slow:
        app.publish("urn:x", {"n": "slow"}, connection=slow, **options)
        time.sleep(0.3)  # Longer than a claim looks back.
        app.publish("urn:x", {"n": "quick"}, **options)
        wait_until(lambda: handled)
    wait_until(lambda: handled == ["quick", "slow"])


def test_keys_keep_their_order_among_several_workers(app, url, start_worker):
    def note(worker, data):
        order[data["n"] % 5].append(data["n"])

    order = [[] for _ in range(5)]
    for _ in range(3):
        start_worker(url, before=note, concurrency=4)
    for n in range(200):
        app.publish("urn:x", {"n": n}, key=str(n % 5))
    wait_until(lambda: sum(map(len, order)) >= 200)
    assert order == [list(range(key, 200, 5)) for key in range(5)]


def test_maintain_prunes_a_retry_record_whatever_its_error(app, url):
    def fail():
        raise ValueError('\0 \\ "updated_at":1}')

    with RetryStore(url) as store:
        with pytest.raises(Exception, match="used its 1 attempts"):
            durable_retry(key="k", store=store, max_attempts=1)(fail)()
        removed = [
            app.storage.maintain(keep_retries=keep).removed_retries for keep in (None, 60, 0)
        ]
        assert (removed, store.get("k")) == ([0, 0, 1], None)
