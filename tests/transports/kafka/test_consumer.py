import json
import math
import os
import random
import signal
import time
from collections import defaultdict

import pytest

from babelqueue.core.messages import Action, Settlement
from babelqueue.testing.contract.rig import PATIENCE, QUIET, bodies, envelope
from babelqueue.transports.kafka import group_member, settings
from tests.contract.stage import URN, fail
from tests.support import wait_until


def retry(rig, held, delay):
    copy = rig.outgoing(held.body, key=held.key, delay=delay)
    copy.summary.attempts += 1
    return Settlement(Action.RETRY, held, copy)


@pytest.mark.parametrize("lease", [2])
def test_an_unfinished_record_comes_again_though_later_ones_were_done(stage):
    stage.publisher.publish(URN, {"n": 0, "gated": True})
    stage.publish(*range(1, 10))
    worker = stage.spawn("work", concurrency=4)
    wait_until(lambda: len(stage.journal("finished")) == 9)
    worker.kill()
    again = stage.rig.take_one()
    assert (json.loads(again.body)["data"]["n"], again.lapses) == (0, 1)


@pytest.mark.parametrize("lease", [2])
def test_a_worker_that_lost_its_partition_writes_no_dead_letter(stage):
    stage.publisher.publish(URN, {"n": 1, "gated": True, "fails": True})
    stalled = stage.spawn("work", max_attempts=1)
    wait_until(lambda: stage.journal("started"))
    stalled.send_signal(signal.SIGSTOP)
    os.waitpid(stalled.pid, os.WUNTRACED)
    stage.rig.ack(stage.rig.take_one())
    stage.open_gate_of_spawned_workers()
    stalled.send_signal(signal.SIGCONT)
    stalled.terminate()
    assert stalled.wait(PATIENCE) == 0
    stage.dead.assert_empty()


def test_a_retry_in_place_holds_back_its_key_and_no_other(stage):
    rig, sent = stage.rig, [envelope(n) for n in range(5)]
    keys = [b"a", b"a", b"b", None, b"a"]
    rig.transport.send([rig.outgoing(b, key=k) for b, k in zip(sent, keys, strict=True)])
    first, second = rig.take(2)
    start = time.monotonic()
    rig.settle(retry(rig, first, 2), Settlement(Action.RELEASE, second))
    assert bodies(rig.take(2)) == sent[2:4]
    again = rig.take(3)
    rig.assert_waited(start, 2)
    assert [(d.body, d.attempts) for d in again] == [(sent[0], 1), (sent[1], 0), (sent[4], 0)]


def test_the_next_owner_reads_a_records_crash_count(stage):
    rig = stage.rig
    first, second, _ = rig.hold(3)
    counter = rig.consumer.crash_counter
    for held, count in [(first, 1), (second, 2), (first, 0)]:
        counter.write(held, count)
    rig.close()
    assert [rig.consumer.crash_counter.read(held) for held in rig.take(3)] == [0, 2, 0]


def test_the_next_owner_keeps_a_retrys_attempts_and_delay(stage):
    rig = stage.rig
    failed, done = rig.hold(2)
    start = time.monotonic()
    rig.settle(retry(rig, failed, 2), Settlement(Action.ACK, done))
    rig.close()
    again = rig.take_one()
    rig.assert_waited(start, 2)
    assert (again.body, again.attempts, again.lapses) == (failed.body, 1, 0)
    rig.assert_empty()


@pytest.mark.parametrize("options", [{"max_buffer_mb": 8}])
def test_fetching_stops_while_too_much_waits_for_a_retry(stage):
    rig, waiting = stage.rig, 0
    sent = rig.fill(60, padding=500_000)
    while held := rig.consumer.reserve(10, 2 if waiting > 8 * 2**20 else 30):
        rig.settle(*(retry(rig, each, 600) for each in held))
        waiting += sum(len(each.body) for each in held)
    assert 8 * 2**20 < waiting < 16 * 2**20 < sum(map(len, sent))


@pytest.mark.parametrize("options", [{"session.timeout.ms": 2000, "max.poll.interval.ms": 2000}])
def test_a_backlog_outlasts_the_poll_interval_without_a_repeat(stage):
    sent = stage.rig.fill(16_000)
    held = stage.rig.take(1)
    time.sleep(3)
    held += stage.rig.take(len(sent) - 1)
    stage.rig.ack(*held)
    assert bodies(held) == sent


@pytest.mark.parametrize(
    "options",
    [{"partitions": 4, "partition.assignment.strategy": "cooperative-sticky"}, {"partitions": 4}],
    ids=["cooperative", "eager"],
)
def test_keys_run_once_and_in_order_while_members_join_and_leave(stage):
    handled, chance = defaultdict(list), random.Random(1)

    def handler(data):
        time.sleep(0.002)
        if chance.random() < 0.02:
            fail(data)
        handled[data["key"]].append(data["n"])

    def progress():
        return sum(map(len, list(handled.values())))

    for key in "abcdefghijkl":
        stage.publisher.publish_many(URN, [{"key": key, "n": n} for n in range(300)], key=key)
    stops = []
    for step in range(1, 6):
        stops.append(stage.work(handler, concurrency=2, max_attempts=50, retry_backoff=0.01))
        wait_until(lambda step=step: progress() >= step * 600)
        if len(stops) > 2:
            stops.pop(0)()
    wait_until(lambda: progress() >= 3600)
    assert handled == {key: list(range(300)) for key in "abcdefghijkl"}


@pytest.mark.parametrize("options", [{"partitions": 2}])
def test_a_partition_that_was_paused_when_revoked_flows_when_it_returns(stage, kafka):
    for number in (0, 1):
        kafka.write(stage.queue, *[b"x"] * 12_000, partition=number)
    stage.rig.ack(stage.rig.take_one())
    time.sleep(1)  # A full backlog pauses its partitions.
    rival = stage.rig.another()
    rival.ack(wait_until(lambda: rival.consumer.reserve(1, QUIET))[0])
    rival.close()
    left = 23_998

    def settle_some():  # A rebalance waits for what is held, so nothing is kept.
        nonlocal left
        taken = stage.rig.consumer.reserve(5_000, QUIET)
        stage.rig.ack(*taken)
        left -= len(taken)
        return not left

    wait_until(settle_some)
    stage.rig.assert_empty()


def test_the_newer_group_protocol_works(kafka, stage):
    app = stage.app(url=f"{kafka.address}?group.protocol=consumer&group_id={stage.queue}")
    rig = stage.rig_on(app.transport)
    rig.ack(*rig.hold(3))
    wait_until(lambda: app.stats().ready == 0)


def test_a_spare_member_under_the_newer_protocol_finds_nothing_and_is_no_error(
    kafka, stage, monkeypatch
):
    url = f"{kafka.address}?group.protocol=consumer&group_id={stage.queue}"
    stage.rig_on(stage.app(url=url).transport).hold(1)
    monkeypatch.setattr(settings, "_BROKERS_SESSION_MS", 500)
    monkeypatch.setattr(group_member, "_ASSIGN_SECONDS", 0)
    stage.rig_on(stage.app(url=url).transport).assert_empty()


def test_an_unsupported_version_is_dead_lettered_as_it_came(stage, kafka):
    body, headers = envelope(), [("binary", b"\xff"), ("bq-schema-version", b"2")]
    kafka.write(stage.queue, body, key=b"", headers=headers)
    stage.work(fail)
    (record,) = kafka.read(stage.dead.queue, 1)
    *kept, (added, _) = record.headers()
    assert (record.value(), record.key(), kept, added) == (body, b"", headers, "bq-group")


def test_a_tombstone_and_a_record_that_fits_only_compressed_are_dead_lettered(stage, kafka):
    large = envelope(padding=3_000_000)
    compressing = {"compression.codec": "gzip", "message.max.bytes": 10**7}
    kafka.write(stage.queue, None, large, settings=compressing)
    stage.work(fail)
    small, copy = sorted(bodies(stage.dead.take(2)), key=len)
    is_intact = copy == large
    assert is_intact
    assert json.loads(small)["dead_letter"]["reason"] == "poison"


def test_no_rebalance_waits_for_a_dead_letter_that_is_refused(stage, kafka):
    rig = stage.rig
    (held,) = rig.hold(1)
    with kafka.refusing_writes(stage.dead.queue):
        assert rig.consumer.settle([rig.settlement(Action.DEAD_LETTER, held)])
    assert rig.another().consumer
    assert wait_until(lambda: rig.consumer.renew([held])) == [held]


def test_a_rebalance_waits_for_a_dead_letter_that_is_slow_to_write(stage, monkeypatch):
    rig = stage.rig
    (held,) = rig.hold(1)
    member, writer = rig.consumer._member, rig.consumer._writer
    write = writer.write_copies

    def write_during_a_rebalance(*arguments):
        tracker = member.buffer.held[held].tracker
        assert rig.another().consumer
        wait_until(lambda: tracker.is_revoked)
        with member.changed:
            member.commit_now()  # By then the member has decided whether to wait.
        return write(*arguments)

    monkeypatch.setattr(writer, "write_copies", write_during_a_rebalance)
    member.renewed_at = -math.inf  # as if the write had lasted for longer than a lease
    assert rig.consumer.settle([rig.settlement(Action.DEAD_LETTER, held)]) == []


def test_copies_reach_a_topic_whose_limit_is_smaller_than_their_batch(stage, kafka):
    rig = stage.rig
    kafka.configure(stage.dead.queue, "max.message.bytes", "1000")
    rig.settle(*(rig.settlement(Action.DEAD_LETTER, held) for held in rig.hold(100)))
    assert stage.publisher.stats().dead == 100


def test_sigterm_finishes_the_running_job_and_then_frees_the_waiting_ones(stage):
    stage.publisher.publish_many(URN, [*[{"n": "quick"}] * 200, {"n": "running", "gated": True}])
    stage.publish(*range(10))
    worker = stage.spawn("work", shutdown_timeout=100)
    wait_until(lambda: "running" in stage.journal("started"))
    worker.terminate()
    wait_until(lambda: stage.publisher.stats().ready == 11)
    stage.open_gate_of_spawned_workers()
    assert worker.wait(PATIENCE) == 0
    assert stage.journal("finished") == ["quick"] * 200 + ["running"]
    assert [held.lapses for held in stage.rig.take(10)] == [0] * 10


def test_a_stop_ends_a_reserve_that_is_waiting_to_join_the_group(stage):
    held = stage.rig.hold(1)  # A newcomer waits until this is settled.
    newcomer, stop_at = stage.rig.another().consumer, time.monotonic() + 0.3
    newcomer.is_stopping = lambda: time.monotonic() > stop_at
    assert newcomer.reserve(1, 0) == []
    stage.rig.ack(*held)
