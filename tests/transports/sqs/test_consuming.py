import time

import pytest

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import LeaseLostError, TransportError
from babelqueue.testing.contract.rig import PATIENCE
from babelqueue.transports.sqs.receiver import Receiver
from tests.contract.stage import URN, fail
from tests.contract.test_failures import failing_except_when_alive
from tests.support import wait_until

HIDE = "change_message_visibility_batch"


def send_as_another_sdk(broker, queue, body, **attributes):
    broker.client.send_message(
        QueueUrl=broker.queue_url(queue),
        MessageBody=body,
        MessageAttributes={
            name.replace("_", "-"): {"DataType": "String", "StringValue": value}
            for name, value in attributes.items()
        },
    )


@pytest.mark.parametrize("server", ["sqs", "moto"])
def test_retries_are_counted_by_sqs_and_wait_for_their_backoff(stage):
    runs = []

    def note_and_fail(data, meta, envelope):
        runs.append((envelope["attempts"], time.monotonic()))
        fail(data)

    stage.publish(1)
    stage.work(note_and_fail, retry_backoff=1, retry_backoff_multiplier=100, retry_backoff_max=2)
    assert stage.dead_letter()["dead_letter"]["attempts"] == 3
    attempts, times = zip(*runs, strict=True)
    assert attempts == (0, 1, 2)
    stage.rig.assert_waited(times[0], 1, until=times[1])
    stage.rig.assert_waited(times[1], 2, until=times[2])


def test_many_retries_are_not_taken_for_deaths(stage):
    stage.publish(1)
    stage.work(fail, max_attempts=25)
    block = stage.dead_letter()["dead_letter"]
    assert (block["attempts"], block["error"]) == (25, "the handler failed")


def test_an_unsupported_version_is_moved_with_its_bytes_and_its_version(stage, broker):
    send_as_another_sdk(broker, stage.queue, "opaque", bq_schema_version="2", tenant="a")
    stage.work(fail)
    moved = stage.dead.take_one()
    assert (moved.body, moved.version, moved.headers) == (b"opaque", "2", {"tenant": "a"})


@pytest.mark.parametrize(
    ("body", "attributes"),
    [
        pytest.param("x" * 2**20, {}, id="the largest body"),
        pytest.param('"' * 600_000, {}, id="doubles when wrapped"),
        pytest.param("x" * (2**20 - 1_000), {"a": "x" * 990}, id="large attributes"),
        pytest.param('"' * 600_000, dict.fromkeys("abcdefghij", "x"), id="ten attributes"),
    ],
)
def test_poison_with_no_room_for_a_record_is_moved_as_it_is(stage, broker, spied, body, attributes):
    send_as_another_sdk(broker, stage.queue, body, **attributes)
    spied.register(URN, fail)
    spied.consume(max_messages=1, timeout=PATIENCE)
    moved = stage.dead.take_one()
    is_intact = moved.body == body.encode() and attributes.items() <= moved.headers.items()
    assert is_intact


def test_a_record_that_its_queue_refuses_gives_way_to_the_original(stage, spied, spy):
    stage.rig.send(b"not json")
    spy.fails = lambda operation, entry: len(entry.get("MessageBody", "")) > 100 or None
    spied.register(URN, fail)
    spied.consume(max_messages=1, timeout=PATIENCE)
    moved = stage.dead.take_one()
    assert moved.body == b"not json"
    assert moved.headers["bq-dead-letter-reason"].startswith("poison")


def test_a_delete_that_fails_is_reported_alone_and_can_be_repeated(stage, spied, spy):
    rig = stage.rig_on(spied.transport)
    held = rig.hold(3)
    spy.fails = lambda operation, entry: False if entry["Id"] == "1" else None
    (failure,) = rig.consumer.settle([Settlement(Action.ACK, delivery) for delivery in held])
    assert failure.settlement.delivery is held[1]
    assert not isinstance(failure.error, LeaseLostError)
    spy.fails = lambda operation, entry: None
    rig.ack(held[1])
    rig.assert_counts()


def test_nothing_is_hidden_past_twelve_hours(stage, spied, spy, caplog):
    rig = stage.rig_on(spied.transport)
    retried, old, too_old = rig.hold(3)
    for delivery, age in ((old, 43_150), (too_old, 43_199)):
        delivery.receipt.received_at -= age
        delivery.receipt.expires_at = time.monotonic() + 10
    assert rig.consumer.renew([old, too_old]) == []
    rig.settle(Settlement(Action.RELEASE, retried, delay=86_400))
    renewal, delay = (entry["VisibilityTimeout"] for entry in spy.entries(HIDE))
    assert 10 < renewal <= 50
    assert 43_000 < delay < 43_200
    assert "12 hours" in caplog.text


def test_an_idle_consumer_polls_seldom(stage, spied, spy):
    consumer, start = stage.rig_on(spied.transport).consumer, time.monotonic()
    for _ in range(40):
        assert consumer.reserve(10, 0.05) == []
    assert len(spy.requests("receive_message")) <= 2 + time.monotonic() - start


def test_what_a_poll_finds_for_a_busy_worker_goes_back(stage, spied, spy):
    stage.publish(*range(30))
    taken = stage.rig_on(spied.transport).consumer.reserve(30, PATIENCE)
    wait_until(lambda: spy.entries(HIDE))
    stage.rig.take(30 - len(taken))


@pytest.mark.parametrize("lease", [600])
def test_a_worker_that_exits_during_a_long_poll_strands_nothing(stage):
    stage.url = stage.url.replace("wait_time=2", "wait_time=20")
    worker = stage.spawn("work")
    stage.publish(0)
    wait_until(lambda: stage.journal("finished"))
    time.sleep(6.5)  # polls have grown too long for `close` to wait for them
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    stage.publish(1)
    assert stage.take_numbers(1) == [1]


@pytest.mark.parametrize("lease", [600])
def test_sigterm_finishes_the_running_job_and_frees_the_waiting_ones(stage):
    worker = stage.spawn("work", shutdown_timeout=100)
    stage.publish(*["quick"] * 200)  # so that the worker reserves ahead
    wait_until(lambda: len(stage.journal("finished")) == 200)
    stage.publisher.publish(URN, {"n": "running", "gated": True})
    wait_until(lambda: "running" in stage.journal("started"))
    stage.publish(*range(10))
    worker.terminate()
    assert stage.take_numbers(10) == list(range(10))
    stage.open_gate_of_spawned_workers()
    assert worker.wait(PATIENCE) == 0
    assert stage.journal("finished")[-1] == "running"


def test_a_refused_retry_is_kept_and_names_the_permission_while_others_flow(
    stage, spied, spy, caplog
):
    spy.denied = {HIDE}
    handled = []
    stage.transport = spied.transport
    stage.publish(1)
    stage.work(failing_except_when_alive(handled))
    wait_until(lambda: "allow sqs:ChangeMessageVisibility" in caplog.text)
    stage.assert_consumes(handled)
    assert handled.count({"n": 1}) == 1
    spy.denied = set()
    assert stage.dead_letter()["data"] == {"n": 1}


def test_a_refused_renewal_does_not_stop_the_consumer(stage, spied, spy, caplog):
    rig = stage.rig_on(spied.transport)
    (held,) = rig.hold(1)
    held.receipt.expires_at = time.monotonic() + 30
    spy.denied = {HIDE}
    assert rig.consumer.renew([held]) == []
    assert "could not renew" in caplog.text


def test_a_long_poll_that_cannot_keep_what_it_finds_says_so(stage, spied, spy, monkeypatch):
    monkeypatch.setattr(Receiver, "_next_wait", lambda self: 20)
    spy.denied = {HIDE}
    stage.publish(1)
    with pytest.raises(TransportError, match="ChangeMessageVisibility"):
        stage.rig_on(spied.transport).consumer.reserve(1, 3)


def test_during_a_backlog_a_brief_reserve_gets_what_it_polled_for(stage, spied, spy, monkeypatch):
    monkeypatch.setattr("babelqueue.transports.sqs.receiver._ROUND_TRIP", PATIENCE)
    rig = stage.rig_on(spied.transport)
    rig.fill(6)
    assert rig.consumer.reserve(1, PATIENCE)
    assert [len(rig.consumer.reserve(1, 0.001)) for _ in range(5)] == [1] * 5
    assert spy.entries(HIDE) == []


def test_a_released_message_is_not_passed_from_poll_to_poll_of_a_closing_consumer(stage):
    rig = stage.rig
    released, *done = rig.hold(100)  # A backlog, so that the consumer polls in parallel.
    rig.ack(*done)
    assert rig.consumer.reserve(100, 0.01) == []
    rig.settle(Settlement(Action.RELEASE, released))
    rig.close()
    # One receive was ours, and one poll may have caught it.
    assert rig.take_one().min_attempts <= released.min_attempts + 2
