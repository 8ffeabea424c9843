"""Snoozing, pausing, the order of queues and the job features, on every broker."""

import time
from collections import Counter

import pytest

from babelqueue import RateLimit, Snooze, current_job
from babelqueue.transports.amqp.subscription import Subscription
from babelqueue.transports.session import releases
from babelqueue.worker import queue_order
from tests.contract.stage import only_on
from tests.jobs.starts import Starts
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("patient_with_the_store")

URN = "urn:test:steered"

on_push_brokers = only_on(["rabbitmq", "kafka", "sqs"])


@pytest.fixture
def state(tmp_path):
    return f"sqlite:///{tmp_path}/steering.db"


def test_a_snooze_uses_no_attempt(stage):
    attempts = []

    def handler(data):
        attempts.append(current_job().attempt)
        if len(attempts) < 3:
            raise Snooze(0.1)
        if len(attempts) == 3:
            raise KeyError

    app = stage.app(max_attempts=2)
    app.register(URN, handler)
    app.publish(URN, {})
    stage.run(app)
    wait_until(lambda: len(attempts) == 4, 60)
    assert attempts == [1, 1, 1, 2]


def test_a_paused_queue_waits_across_restarts_until_it_is_resumed(stage, state, caplog):
    ran = []
    first, second = stage.app(state=state), stage.app(state=state)
    for app in (first, second):
        app.register(URN, ran.append)
    stage.run(first)
    first.publish(URN, {"n": 0})
    wait_until(lambda: ran, 60)
    second.pause()
    wait_until(lambda: "is paused" in caplog.text)
    first.publish(URN, {"n": 1})
    assert second.run(burst=True, timeout=0.3) == 0
    assert (len(ran), second.paused_queues()) == (1, {second.queue})
    second.resume()
    wait_until(lambda: len(ran) == 2, 60)


def test_pausing_gives_back_a_backlog_and_uses_no_attempt(stage, state, caplog):
    app, attempts = stage.app(state=state, max_attempts=1), {}

    @app.handler(URN)
    def handler(data):
        attempts[data["n"]] = current_job().attempt
        if len(attempts) == 50:  # The jobs were quick, so the worker has prefetched more.
            app.pause()
            wait_until(lambda: "is paused" in caplog.text)

    app.publish_many(URN, [{"n": n} for n in range(150)])
    stage.run(app)
    wait_until(lambda: "is paused" in caplog.text, 60)
    # Another consumer gets all the rest, long before any lease could expire.
    held = stage.rig.take(100)
    stage.rig.settle(*releases(held))
    stage.rig.close()
    assert len(attempts) == 50
    app.resume()
    wait_until(lambda: len(attempts) == 150, 60)
    assert set(attempts.values()) == {1}


@pytest.fixture
def two_backlogs(stage, monkeypatch):
    """An app, its queues "paid" and "free" with 300 messages each, and which of them have run."""
    monkeypatch.setattr(queue_order, "_LONGEST_SILENCE", 60)  # A broker here may be that slow.
    app, ran = stage.app(), []
    app.register(URN, lambda data: ran.append(data["from"]))
    queues = {name: f"{stage.queue}-{name}" for name in ("paid", "free")}
    for name, queue in reversed(queues.items()):
        stage.broker.create_queue(queue)
        app.publish_many(URN, [{"from": name}] * 300, queue=queue)
    return app, list(queues.values()), ran


@on_push_brokers
def test_strict_order_empties_the_first_queue_first(stage, two_backlogs):
    app, queues, ran = two_backlogs
    stage.run(app, queues, order="strict")
    wait_until(lambda: len(ran) == 600, 60)
    # SQS cannot tell of the messages that eight polls of ten may be bringing.
    in_transit = 80 if stage.url.startswith("sqs") else 0
    assert ran.index("free") >= 300 - in_transit


@only_on(["rabbitmq"])
def test_strict_order_waits_for_a_broker_that_is_slow_to_push(stage, two_backlogs, monkeypatch):
    app, queues, ran = two_backlogs
    resubscribe = Subscription._resubscribe

    def slowly(subscription):
        time.sleep(0.1)
        resubscribe(subscription)

    monkeypatch.setattr(Subscription, "_resubscribe", slowly)
    stage.run(app, queues, order="strict")
    wait_until(lambda: len(ran) == 600, 60)
    assert ran.index("free") == 300


@on_push_brokers
def test_under_strict_order_a_trickle_does_not_starve_a_later_queue(stage, two_backlogs):
    app, (paid, free), ran = two_backlogs
    stage.run(app, [paid, free], order="strict")

    def has_finished_despite_one_more():
        app.publish(URN, {"from": "paid"}, queue=paid)
        time.sleep(0.05)
        return ran.count("free") == 300

    wait_until(has_finished_despite_one_more, 60)


@on_push_brokers
def test_weights_share_a_worker(stage, two_backlogs):
    app, (paid, free), ran = two_backlogs
    stage.run(app, {paid: 3, free: 1})
    wait_until(lambda: len(ran) == 600, 60)
    assert 0.7 < Counter(ran[:300])["paid"] / 300 < 0.8


def test_a_limited_batch_of_tracked_jobs_finishes(stage, state, monkeypatch):
    app, ended = stage.app(state=state, concurrency=3, max_attempts=1), []
    starts = Starts(monkeypatch)

    @app.job(URN, track=True, limits=[RateLimit("4/0.5s")])
    def member(data):
        starts.note()
        return current_job().attempt

    app.register("urn:done", lambda data: ended.append(current_job().batch.status().succeeded))
    with app.batch(then="urn:done") as batch:
        ids = [batch.add(member, {}) for _ in range(24)]
    stage.run(app)
    assert wait_until(lambda: ended, 90) == [24]
    assert {member.handle(id).result(0) for id in ids} == {1}
    assert starts.shortest_span(5) > 0.4


def test_a_snooze_outlasts_its_worker(stage, state):
    """With a store, since SQS otherwise counts what the stopping worker gives back."""
    runs = {}

    def handler(data):
        runs.setdefault(data["n"], []).append((time.monotonic(), current_job().attempt))
        if len(runs[data["n"]]) == 1:
            raise Snooze(2 + data["n"] / 1000)

    stage.publish(*range(200))
    stop = stage.work(handler, state=state)
    wait_until(lambda: len(runs) == 200, 60)
    stop()
    stage.work(handler, state=state)
    wait_until(lambda: all(len(each) == 2 for each in runs.values()), 60)
    for (snoozed_at, _), (ran_at, attempt) in runs.values():
        assert (ran_at - snoozed_at >= 2 - stage.broker.delay_step, attempt) == (True, 1)
