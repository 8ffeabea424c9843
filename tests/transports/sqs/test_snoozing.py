"""SQS counts every receive, but a wait must use no attempt and must not look like a crash."""

import time

import pytest

from babelqueue import Snooze, current_job
from babelqueue.core.context import current_call
from babelqueue.core.messages import Action, Settlement
from babelqueue.testing.contract.rig import PATIENCE
from babelqueue.transports.sqs import mapping, snoozing
from tests.contract.stage import URN
from tests.support import wait_until
from tests.transports.sqs.test_crashes import a_day_later, local_files, state  # noqa: F401

SEND, HIDE = "send_message_batch", "change_message_visibility_batch"

on_both_kinds = pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"])
on_fifo = pytest.mark.parametrize("fifo", [True], ids=["fifo"])


def snooze(delivery, delay):
    return Settlement(Action.RELEASE, delivery, delay=delay, cause=Snooze(delay))


@on_both_kinds
@pytest.mark.parametrize("has_store", [True, False], ids=["store", "no store"])
@pytest.mark.usefixtures("a_day_later")
def test_only_failures_count_for_attempts_and_backoff(stage, state):  # noqa: F811
    seen, failures = [], []

    def handler(data):
        seen.append((current_job().attempt, current_call.get().delivery.lapses))
        raise Snooze(0.01) if len(seen) % 2 else KeyError

    def backoff(failed, error):
        failures.append(failed)
        return 0

    stage.publish(1)
    stage.work(handler, state=state, retry_backoff=backoff)
    assert stage.dead_letter()["dead_letter"]["attempts"] == 3
    assert seen == [(attempt, 0) for attempt in (1, 1, 2, 2, 3, 3)]
    assert failures == [1, 2]


@on_both_kinds
def test_snoozing_brings_the_redrive_policy_no_nearer(stage, spied):
    rig = stage.rig_on(spied.transport)
    (held,) = rig.hold(1)
    for _ in range(2):
        rig.settle(snooze(held, 0.01))
        held = rig.take_one()
        assert held.receipt.message["Attributes"]["ApproximateReceiveCount"] == "1"
    rig.ack(held)
    rig.assert_counts()


@on_both_kinds
@pytest.mark.parametrize("has_store", [True])
def test_with_a_store_no_release_uses_an_attempt(stage, state):  # noqa: F811
    stage.publish(1)
    for _ in range(4):
        with stage.app(state=state) as app, app.receive(timeout=PATIENCE) as message:
            assert message.attempts == 0
            message.release()


def test_a_wait_beyond_the_longest_delay_takes_several_copies(stage, spied, spy, monkeypatch):
    monkeypatch.setattr(mapping, "MAX_DELAY", 1)
    rig = stage.rig_on(spied.transport)
    (first,) = rig.hold(1)
    started = time.time()
    rig.settle(snooze(first, 2.5))
    again = rig.take_one()
    assert time.time() - started >= 2.5
    assert (again.body, again.min_attempts) == (first.body, 0)
    delays = [entry["DelaySeconds"] for entry in spy.entries(SEND)[1:]]
    assert len(delays) > 1 and set(delays) == {1}
    rig.ack(again)
    rig.assert_counts()


def test_a_copy_keeps_every_header_and_its_dead_letter_has_no_counts(stage):
    headers, seen = {f"h{n}": "v" for n in range(4)}, []

    def handler(data):
        seen.append(current_job().headers)
        raise Snooze(0.01) if len(seen) == 1 else KeyError

    stage.publisher.publish(URN, {}, headers=headers)
    stage.work(handler, max_attempts=1)
    attributes = stage.dead.take_one().receipt.message["MessageAttributes"]
    assert seen == [headers, headers]
    assert len(attributes) == 10 and mapping.SNOOZE_ATTRIBUTE not in attributes


def test_a_refused_deletion_makes_no_second_copy(stage, spied, spy):
    rig = stage.rig_on(spied.transport)
    (held,) = rig.hold(1)
    spy.denied.add("delete_message_batch")
    assert rig.consumer.settle([snooze(held, 60)])
    spy.denied.clear()
    rig.settle(snooze(held, 60))
    rig.assert_counts(delayed=1)


def test_a_worker_that_may_not_send_keeps_the_message_instead(stage, spied, spy, caplog):
    rig = stage.rig_on(spied.transport)
    (held,) = rig.hold(1)
    spy.denied.add(SEND)
    rig.settle(snooze(held, 0.01))
    assert rig.take_one().min_attempts == 0
    assert "allow sqs:SendMessage" in caplog.text


@on_fifo
def test_the_rest_of_a_group_waits_for_a_snoozed_message_and_other_groups_do_not(stage):
    ran = []

    def handler(data):
        ran.append(data["n"])
        if data["n"] == 1 and 3 not in ran:
            raise Snooze(0.05)

    stage.publisher.publish_many(URN, [{"n": 1}, {"n": 2}], key="a")
    stage.work(handler, max_attempts=1)
    wait_until(lambda: len(ran) > 5)
    stage.publisher.publish(URN, {"n": 3}, key="b")
    wait_until(lambda: 2 in ran)
    assert ran[-3:] == [3, 1, 2]


@on_fifo
def test_a_closing_consumer_hides_what_it_kept_for_the_rest_of_the_wait(stage, spied, spy, lease):
    rig = stage.rig_on(spied.transport)
    rig.settle(snooze(*rig.hold(1), 2_000))
    rig.close()
    kept, given_back = (entry["VisibilityTimeout"] for entry in spy.entries(HIDE))
    assert kept == 2_000 + lease
    assert 1_900 < given_back <= 2_000


@on_fifo
@pytest.mark.parametrize(("delay", "room"), [(7 * 3600, 2**20), (60, 0)])
def test_what_cannot_be_kept_waits_in_the_queue(stage, spied, spy, monkeypatch, delay, room):
    monkeypatch.setattr(snoozing, "MAX_KEPT_BYTES", room)
    rig = stage.rig_on(spied.transport)
    rig.settle(snooze(*rig.hold(1), delay))
    rig.close()
    assert [entry["VisibilityTimeout"] for entry in spy.entries(HIDE)] == [delay]
