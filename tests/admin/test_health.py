import socket
import threading

import pytest

from babelqueue import BabelQueue, EnvelopeCodec, Stats
from babelqueue.admin.health import (
    PAUSED,
    Finding,
    Limits,
    Workforce,
    check_health,
    judge,
    worst_status,
)
from babelqueue.admin.queues import known_queues
from babelqueue.admin.stats import queue_stats
from babelqueue.exceptions import TransportError
from babelqueue.worker.monitoring import records
from tests.support import wait_until

LIMITS = Limits(ready=1, age=3600, dead=0)


def test_the_worst_queue_decides_the_status(app):
    app.publish("urn:x", {}, queue="emails")
    assert check_health(app, [], LIMITS).status == "healthy"
    app.publish_many("urn:x", [{}, {}])
    report = check_health(app, [], LIMITS)
    assert report.status == "degraded"
    assert worst_status(report.findings["emails"]) == "healthy"
    assert report.findings["orders"][0] == Finding("degraded", "2 ready (limit 1)")


def test_a_broker_that_is_down_is_reported_and_not_raised():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{not_listening.getsockname()[1]}"
        with BabelQueue(url, queue="orders") as app:
            report = check_health(app, [], LIMITS)
    assert (report.status, list(report.findings)) == ("unhealthy", ["orders"])


@pytest.mark.parametrize(
    ("worker", "status", "reason"),
    [
        ({"ago": 1}, "healthy", ""),
        ({"ago": 100}, "unhealthy", "1 stale worker (host:100)"),
        ({"ago": 1, "has_stopped": True}, "degraded", "1 ready and no worker"),
        ({"ago": 100, "has_stopped": True}, "unhealthy", "1 ready and no worker"),
        ({"ago": 100, "has_stopped": True, "is_burst": True}, "healthy", "was a burst"),
        (None, "healthy", "other SDKs"),
    ],
)
def test_waiting_work_is_judged_by_the_workers_that_it_has_had(app, report, worker, status, reason):
    if worker:
        report("orders", **worker)
    app.publish("urn:x", {})
    health = check_health(app, [], Limits())
    assert health.status == status
    assert reason in " ".join(it.reason for it in health.findings["orders"])


@pytest.mark.parametrize(("in_flight", "status"), [(0, "degraded"), (1, "healthy")])
def test_old_work_that_nobody_holds_needs_no_heartbeat_to_be_noticed(app, in_flight, status):
    stats = Stats(ready=5, delayed=0, in_flight=in_flight, dead=0, oldest_age=120)
    findings = judge(app, known_queues(app)[0], stats, Limits(), Workforce.read(app))
    assert worst_status(findings) == status


@pytest.mark.parametrize(("is_burst", "status"), [(False, "degraded"), (True, "healthy")])
def test_what_a_forgotten_worker_still_holds_is_noticed(app, report, is_burst, status):
    report("orders", ago=700, has_stopped=True, is_burst=is_burst)
    app.publish("urn:x", {})
    with app.receive():
        stats = app.stats()
    findings = judge(app, known_queues(app)[0], stats, Limits(), Workforce())
    assert (stats.in_flight, worst_status(findings)) == (1, status)


@pytest.mark.parametrize(
    ("rest", "status"), [("pause", "healthy"), ("burst", "healthy"), (None, "degraded")]
)
def test_overdue_delays_are_no_fault_in_a_pause_or_between_bursts(app, report, rest, status):
    report("orders", ago=1, has_stopped=rest == "burst", is_burst=rest == "burst")
    if rest == "pause":
        app.pause()
    stats = Stats(ready=1, delayed=0, in_flight=0, dead=0, oldest_age=20, overdue=1)
    findings = judge(app, known_queues(app)[0], stats, Limits(), Workforce.read(app))
    assert worst_status(findings) == status


def publish_from_yesterday(app, count):
    envelope = EnvelopeCodec.make("urn:x", {}, queue=app.queue)
    envelope["meta"]["created_at"] -= 86_400_000
    for _ in range(count):
        app.transport.publish(app.queue, EnvelopeCodec.encode(envelope))


def test_on_redis_no_message_has_waited_since_before_the_queue_was_drained(redis_app, monkeypatch):
    monkeypatch.setattr(records, "BEAT_EVERY", 0.05)
    app, gate = redis_app, threading.Event()
    app.register("urn:x", lambda data: gate.wait(30))
    worker = threading.Thread(target=app.run)
    worker.start()
    try:
        wait_until(lambda: known_queues(app, [app.queue])[0].longest_wait < 60)
        publish_from_yesterday(app, 50)
        assert app.stats().oldest_age > 86_000
        assert check_health(app, [app.queue], Limits()).status == "healthy"
        wait_until(lambda: check_health(app, [app.queue], Limits(age=0.3)).status == "degraded")
    finally:
        gate.set()
        app.stop()
        worker.join()
    publish_from_yesterday(app, 1)
    assert queue_stats(app, [app.queue])[app.queue].oldest_age < 60


def test_on_redis_a_backlog_that_was_never_drained_keeps_its_age(redis_app):
    redis_app.register("urn:x", lambda data: None)
    publish_from_yesterday(redis_app, 10)
    redis_app.run(max_messages=3)
    assert queue_stats(redis_app, [redis_app.queue])[redis_app.queue].oldest_age > 86_000


def test_a_paused_queue_is_said_to_be_and_needs_no_worker(app, report):
    report("orders", ago=100, has_stopped=True)
    app.publish("urn:x", {})
    app.pause()
    assert check_health(app, [], Limits()).findings == {"orders": [PAUSED]}


def test_a_store_that_is_down_is_degraded_and_the_queue_is_still_checked():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{not_listening.getsockname()[1]}"
        with BabelQueue("memory://", state=url) as app:
            app.publish_many("urn:x", [{}, {}])
            ready, workers = check_health(app, [], LIMITS).findings["default"]
    assert ready == Finding("degraded", "2 ready (limit 1)")
    assert workers.status == "degraded" and "workers are not known" in workers.reason


@pytest.mark.parametrize("queue", ["orders", "of another language"])
def test_a_schedule_that_cannot_be_published_is_degraded(app, monkeypatch, queue):
    def refuse(messages):
        raise TransportError("it is full")

    app.schedule("sales", "urn:x", every=3600, queue=queue)
    now = [app.features.state("a test").now() - 7200]
    scheduler = app.features.scheduler(lambda: now[0])
    scheduler.turn()
    monkeypatch.setattr(app.transport, "send", refuse)
    monkeypatch.setattr("babelqueue.jobs.schedules.records.HELD_FOR", 10**9)
    now[0] += 3600
    scheduler.turn()
    (finding,) = [
        it for it in check_health(app, [], LIMITS).findings[queue] if "sales" in it.reason
    ]
    assert finding.status == "degraded" and "cannot publish" in finding.reason


@pytest.mark.parametrize(("has_stopped", "status"), [(True, "degraded"), (False, "healthy")])
def test_a_late_schedule_is_a_fault_unless_workers_run_without_it(app, report, has_stopped, status):
    app.schedule("sales", "urn:x", every=60)
    then = app.features.state("a test").now() - 7200
    app.features.scheduler(lambda: then).turn()
    report("orders", 0, has_stopped=has_stopped)
    (finding,) = check_health(app, [], LIMITS).findings["orders"]
    assert finding.status == status and finding.reason.endswith("late: no worker has it")
