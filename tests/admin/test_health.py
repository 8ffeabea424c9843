import socket

from babelqueue import BabelQueue
from babelqueue.admin.health import Finding, Limits, check_health, worst_status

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
