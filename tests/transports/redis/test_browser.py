import json
from contextlib import closing
from unittest.mock import Mock

import pytest

from babelqueue import BabelQueue
from babelqueue.admin import stranded
from babelqueue.testing.contract.rig import envelope
from babelqueue.transports.redis import discovery
from tests.transports.redis.tools import send


def created(seconds, attempts=0):
    members = json.loads(envelope())
    members["meta"]["created_at"] = int(seconds * 1000)
    return json.dumps(members | {"attempts": attempts}).encode()


def test_queues_are_found_by_any_of_their_keys_and_other_lists_are_not(connect, private, laravel):
    transport = connect(private.url, laravel_compat=laravel)
    send(transport, "ready", envelope())
    send(transport, "later", envelope(), delay=1)
    send(transport, "held", envelope())
    send(transport, "gone.dlq", b"poison")
    with closing(transport.open("held")) as consumer:
        consumer.reserve(1, 0)
    private.client.rpush("recent-logins", "ann")
    private.client.rpush(b"queues:\xff", envelope())
    private.client.zadd("scores:delayed", {"ann": 1})
    assert transport.browser.queues().names == ["gone.dlq", "held", "later", "ready"]


def test_a_later_search_for_queues_is_spread_over_calls(connect, private, monkeypatch):
    monkeypatch.setattr(discovery, "_KEYS_PER_CALL", 10)
    transport = connect(private.url)
    private.client.mset({f"key{n}": "" for n in range(200)})
    send(transport, "old", envelope())
    assert transport.browser.queues(0).names == ["old"]
    private.client.rename("old", "new")
    answers = [transport.browser.queues(0).names for _ in range(60)]
    assert "old" in answers[0] and answers[-1] == ["new"]


def test_a_user_who_may_not_scan_can_page_and_is_told_the_list_is_incomplete(connect, private):
    private.client.execute_command("ACL SETUSER limited on >pw ~orders* +@all -scan -zscan")
    transport = connect(private.url.replace("//", "//limited:pw@"))
    send(transport, "orders", envelope())
    assert len(transport.browser.page("orders", "ready", None, 5).messages) == 1
    assert not transport.browser.queues().is_complete


def test_a_message_whose_delay_is_over_is_listed_as_ready_and_not_moved(
    transport, queue, clock, server, prefix
):
    first, due = envelope(), envelope()
    send(transport, queue, first)
    send(transport, queue, due, delay=5)
    clock.now += 6
    assert [it.body for it in transport.browser.messages(queue, "ready")] == [first, due]
    assert list(transport.browser.messages(queue, "delayed")) == []
    assert server.zcard(f"{prefix}{queue}:delayed") == 1


def test_a_message_is_found_after_it_moved_far_in_either_direction(
    transport, queue, server, prefix
):
    send(transport, queue, *[b"%d" % n for n in range(6000)])
    ref = list(transport.browser.messages(queue, "ready"))[5500].ref
    server.lpush(prefix + queue, *[b"released"] * 100)
    assert transport.browser.get(queue, ref).body == b"5500"
    server.ltrim(prefix + queue, 5400, -1)
    assert transport.browser.get(queue, ref).body == b"5500"


def test_a_deleted_message_is_not_searched_for_to_the_head(transport, queue, monkeypatch):
    send(transport, queue, *[b"%d" % n for n in range(20_000)])
    ref = list(transport.browser.messages(queue, "ready"))[-2].ref
    assert transport.browser.delete(queue, ref)
    monkeypatch.setattr(transport.admin, "browse", steps := Mock(wraps=transport.admin.browse))
    assert (transport.browser.get(queue, ref), steps.call_count) == (None, 3)


def test_the_oldest_age_goes_by_a_first_attempt_or_the_end_of_a_delay(transport, queue, clock):
    send(transport, queue, created(clock.now - 9000), delay=5)
    assert transport.admin.count(queue).oldest_age is None
    clock.now += 15
    assert transport.admin.count(queue).oldest_age == pytest.approx(10, abs=1)
    send(transport, queue, b"poison", created(clock.now - 500, attempts=1), created(clock.now - 60))
    assert transport.admin.count(queue).oldest_age == pytest.approx(60, abs=1)


def test_one_message_that_was_long_delayed_does_not_age_a_busy_queue(transport, queue, clock):
    send(transport, queue, envelope(), *[created(clock.now - age) for age in (9000, 3, 2)])
    with closing(transport.open(queue)) as consumer:
        consumer.reserve(1, 0)
        assert transport.admin.count(queue).oldest_age == pytest.approx(3, abs=0.1)


def test_only_reservations_that_stay_without_a_lease_are_requeued(redis_url, queue, server):
    processing, twin, finished = f"{queue}:processing", envelope(), envelope()
    with BabelQueue(redis_url, queue=queue) as app, closing(app.transport.open(queue)) as ours:
        send(app.transport, queue, twin, envelope())
        held = ours.reserve(2, 0)
        server.rpush(processing, twin, finished)
        found = stranded.find_stranded(app, queue, watch=0)
        assert [it.body for it in found] == [twin, finished]
        server.lrem(processing, 1, finished)
        server.rpush(processing, newer := envelope())
        assert [stranded.requeue(app, queue, found) for _ in range(2)] == [1, 0]
        assert server.lrange(queue, 0, -1) == [twin]
        assert sorted(server.lrange(processing, 0, -1)) == sorted([twin, held[1].body, newer])
        assert ours.renew(held) == []
