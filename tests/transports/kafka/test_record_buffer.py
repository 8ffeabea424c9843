"""Records that wait, behind a key or in backoff, hold up no others."""

import time

import pytest

from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka.offset_tracker import OffsetTracker
from babelqueue.transports.kafka.record_buffer import MemoryBudget, RecordBuffer
from tests.contract.stage import URN, fail
from tests.support import wait_until


def fetched(budget, count, size=1_000):
    buffer, tracker = RecordBuffer(budget), OffsetTracker(-1, None)
    budget.buffers.add(buffer)
    buffer.extend([tracker.add(at, Delivery(b"", at), size) for at in range(count)])
    return buffer


def test_a_hot_key_holds_up_no_other(stage):
    stage.publisher.publish_many(URN, [{"n": "hot"}] * 15_000, key="hot")
    stage.publisher.publish(URN, {"n": "other"}, key="other")
    started = []

    def handler(data):
        started.append(data["n"])
        gate.wait()

    gate = stage.gate()
    stage.work(handler, concurrency=4)
    stage.callback(gate.set)
    wait_until(lambda: sorted(started) == ["hot", "other"])


def test_a_keys_backlog_is_redelivered_in_order_and_most_of_it_is_not_blamed_again(stage):
    rig, sent = stage.rig, [b"%d" % n for n in range(200)]
    rig.transport.send([rig.outgoing(body, key=b"hot") for body in sent])
    rig.transport.send([rig.outgoing(b"other", key=b"other")])
    rig.take(201)
    rig.close()
    while rig.consumer.reserve(20, 5)[-1].body != b"other":
        pass
    rig.close()
    again = []
    while len(again) < 201:
        again += (held := rig.consumer.reserve(20, 5))
        rig.ack(*held)
    hot = [(each.body, each.lapses) for each in again if each.key == b"hot"]
    assert hot == list(zip(sent, [2] * 20 + [1] * 180, strict=True))


def test_twenty_thousand_records_in_backoff_hold_up_no_other(stage):
    handled = []
    stage.publish(*range(20_000), "last")
    stage.work(lambda d: handled.append(d) if d["n"] == "last" else fail(d), retry_backoff=600)
    wait_until(lambda: handled, timeout=60)


def test_known_records_run_behind_twenty_thousand_that_are_released(stage):
    handled = []
    stage.publisher.publish_many("urn:test:unknown", [{}] * 20_000)
    stage.publish(*range(100))
    stage.work(handled.append, on_unknown_urn="release", unknown_urn_release_delay=0.01)
    wait_until(lambda: len(handled) == 100, timeout=60)


@pytest.mark.parametrize("limit", [1, 7])
def test_records_that_keep_coming_due_take_turns_with_new_ones(limit):
    buffer, seen = fetched(MemoryBudget(2**30), 100), set()
    for _ in range(300 // limit):
        records = [buffer.held.pop(each) for each in buffer.take(limit)]
        for record in records:
            seen.add(record.offset)
            record.due = time.time() * 1000 + 1
        buffer.give_back(records)
        time.sleep(0.002)
    assert len(seen) == 100


def test_topics_share_the_limits_and_each_can_still_fetch():
    budget = MemoryBudget(2**24)
    first = fetched(budget, 1_000)
    assert first.has_room()
    others = [fetched(budget, 1_000) for _ in range(9)]
    assert not first.has_room()
    for buffer in (first, *others):
        buffer.take(1_000)
    assert first.has_room()
    fetched(budget, 1, 2**24)
    assert not first.has_room()
    assert fetched(budget, 0).has_room()


def test_a_rebalance_does_not_wait_for_a_hot_keys_backlog(stage):
    stage.publisher.publish_many(URN, [{"n": n} for n in range(5_000)], key="hot")
    stage.publisher.publish(URN, {"n": "other"}, key="other")
    handled = []

    def handler(data):
        handled.append(data["n"])
        time.sleep(0.05)

    stage.work(handler, concurrency=2)
    wait_until(lambda: "other" in handled)
    assert stage.rig.consumer.reserve(1, 0) is not None  # It raises if it cannot join in time.
    assert len(handled) < 1_000
