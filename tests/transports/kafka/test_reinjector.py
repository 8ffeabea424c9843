import json
import time

import pytest

from babelqueue.exceptions import TransportError, UnsupportedError
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.transports.kafka import tier_reader
from tests.contract.stage import URN, fail
from tests.support import wait_until


@pytest.fixture
def options():
    return {"retry_tiers_ms": "300,1000"}


def test_a_failing_message_climbs_the_tiers_and_keeps_its_key(stage, kafka, reinjecting):
    stage.publisher.publish(URN, {}, key="k", headers={"note": "kept"})
    stage.work(fail, max_attempts=4)
    dead = stage.dead.take_one()
    assert (dead.key, dead.headers, dead.attempts) == (b"k", {"note": "kept"}, 4)
    parked = kafka.read(f"{stage.queue}.retry.1", 1) + kafka.read(f"{stage.queue}.retry.2", 2)
    headers = [dict(record.headers()) for record in parked]
    assert [json.loads(record.value())["attempts"] for record in parked] == [1, 2, 3]
    assert [each["bq-attempts"] for each in headers] == [b"1", b"2", b"3"]
    assert [each["bq-delay"] for each in headers] == [b"300", b"1000", b"1000"]
    assert {each["bq-original-topic"] for each in headers} == {stage.queue.encode()}
    for record in kafka.read(stage.queue, 4):
        assert not {"bq-delay", "bq-original-topic"} & dict(record.headers()).keys()


def test_two_parked_records_come_back_in_order_and_not_early(stage, reinjecting):
    starts = {}
    for body in (envelope(1), envelope(2)):
        starts[body] = time.monotonic()
        stage.transport.publish_delayed(stage.queue, body, 301)
        time.sleep(0.3)
    for body, start in starts.items():
        assert stage.rig.take_one().body == body
        stage.rig.assert_waited(start, 1)
    stage.rig.assert_empty()


def test_a_delay_beyond_the_largest_tier_raises(stage):
    with pytest.raises(UnsupportedError):
        stage.publisher.publish(URN, {}, delay=1.1)


def test_timestamps_in_the_future_wait_one_delay_together(stage, kafka, reinjector):
    tier = f"{stage.queue}.retry.2"
    kafka.configure(tier, "message.timestamp.type", "CreateTime")
    kafka.write(tier, *[b"x"] * 200, timestamp=int(time.time() + 1800) * 1000)
    start = time.monotonic()
    assert reinjector.run(max_idle=0) == 200
    stage.rig.assert_waited(start, 1)


def test_a_refused_write_is_repeated_and_a_confirmed_one_is_not(stage, kafka, reinjector):
    sent = [envelope(n) for n in range(3)]
    kafka.write(f"{stage.queue}.retry.1", *sent)
    with kafka.refusing_writes(stage.queue), pytest.raises(TransportError, match=stage.queue):
        wait_until(reinjector.run_once)
    assert reinjector.run(max_idle=0) == 3
    reinjector.close()
    assert reinjector.run(max_idle=0) == 0
    assert bodies(stage.rig.take(3)) == sent
    stage.rig.assert_empty()


def test_a_message_whose_retry_is_refused_is_kept_while_others_flow(
    stage, kafka, reinjecting, caplog
):
    handled, tier = [], f"{stage.queue}.retry.1"

    def fail_first(data):
        handled.append(data)
        assert len(handled) > 1

    with kafka.refusing_writes(tier):
        stage.publish(1)
        stage.work(fail_first)
        wait_until(lambda: f"could not write to the Kafka topic {tier!r}" in caplog.text)
        stage.assert_consumes(handled)
        # The later record stops counting at the next commit, and the refused one never does.
        assert wait_until(lambda: (stats := stage.publisher.stats()).ready < 2 and stats).ready == 1
    wait_until(lambda: len(handled) == 3 and not stage.publisher.stats().ready)
    assert handled == [{"n": 1}, {"n": "alive"}, {"n": 1}]


@pytest.mark.parametrize("lease", [1])
@pytest.mark.parametrize("options", [{"retry_tiers_ms": "2500"}])
def test_a_delay_longer_than_the_lease_ends_once_and_not_early_across_restarts(stage, reinjector):
    start = time.monotonic()
    stage.publisher.publish(URN, {}, delay=2.5)
    moved = 0
    while not moved:
        moved = sum(reinjector.run_once() for _ in range(6))
        reinjector.close()
    stage.rig.assert_waited(start, 2.5)
    assert (moved, reinjector.run(max_idle=0), stage.publisher.stats().ready) == (1, 0, 1)


def test_records_reach_a_topic_whose_limit_is_smaller_than_their_batch(stage, kafka, reinjector):
    sent = [envelope(n) for n in range(100)]
    kafka.configure(stage.queue, "max.message.bytes", "1000")
    kafka.write(f"{stage.queue}.retry.1", *sent)
    assert reinjector.run(max_idle=0) == 100
    assert bodies(stage.rig.take(100)) == sent


def test_nothing_is_skipped_in_a_tier_that_was_created_again(stage, kafka, reinjector):
    tier = f"{stage.queue}.retry.1"
    kafka.write(tier, *[b"old"] * 5)
    assert reinjector.run(max_idle=0) == 5
    kafka.delete_queue(tier)
    kafka.create_queue(stage.queue)
    kafka.write(tier, *[b"new"] * 20)
    assert reinjector.run(max_idle=1) == 20


def test_a_commit_that_lands_on_a_new_tier_skips_nothing(stage, kafka, reinjector, monkeypatch):
    tier, commit_offsets = f"{stage.queue}.retry.1", tier_reader.commit_offsets

    def commit_late(client, offsets):
        if offsets:
            monkeypatch.undo()
            kafka.delete_queue(tier)
            kafka.create_queue(stage.queue)
            kafka.write(tier, *[b"new"] * 20)
        return commit_offsets(client, offsets)

    monkeypatch.setattr(tier_reader, "commit_offsets", commit_late)
    kafka.write(tier, *[b"old"] * 5)
    wait_until(reinjector.run_once)
    reinjector.close()
    reinjector.run(max_idle=0)
    assert stage.publisher.stats().ready == 25


def test_records_reach_a_work_topic_that_was_created_again(stage, kafka, reinjecting):
    kafka.write(f"{stage.queue}.retry.1", *[b"old"] * 5)
    kafka.read(stage.queue, 5)
    kafka.delete_queue(stage.queue)
    kafka.create_queue(stage.queue)
    kafka.write(f"{stage.queue}.retry.1", b"new")
    assert kafka.read(stage.queue, 1)[-1].value() == b"new"
