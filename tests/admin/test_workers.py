import os

from babelqueue.admin.workers import list_workers
from babelqueue.state.base import Put
from babelqueue.worker.monitoring.records import worker_key


def test_a_silent_worker_is_stale(app, report):
    report("orders", ago=1)
    report("emails", ago=100)
    assert {it.name: it.is_alive for it in list_workers(app)} == {"host:1": True, "host:100": False}
    assert [it.name for it in list_workers(app, "emails")] == ["host:100"]


def test_a_consumer_that_only_the_database_knows_is_one_worker_too(app):
    for queue in ("orders", "emails"):
        with app.receive(queue, timeout=0):
            pass
    (worker,) = list_workers(app)
    assert (worker.pid, worker.queues, worker.version) == (os.getpid(), ["emails", "orders"], None)


def test_a_record_that_cannot_be_read_is_left_out(app):
    app.features.state("a test").commit([[Put(worker_key("x"), b"\xc1", 60)]])
    assert list_workers(app) == []
