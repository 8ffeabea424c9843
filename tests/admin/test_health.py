import socket

import pytest

from babelqueue import BabelQueue, Stats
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
