import pytest

from babelqueue import BabelQueue, Reject
from babelqueue.state.base import Put
from babelqueue.worker.monitoring import records


@pytest.fixture(autouse=True)
def no_stall_is_an_outage_or_ends_a_page(patient_with_the_store, monkeypatch):
    monkeypatch.setattr("babelqueue.admin.browsing.STEP_SECONDS", 60)


@pytest.fixture
def app():
    with BabelQueue("memory://", queue="orders") as app:
        yield app


@pytest.fixture
def redis_app(redis_url, queue):
    with BabelQueue(redis_url, queue=queue) as app:
        yield app


@pytest.fixture
def fail(app):
    """Dead-letters one message with each of the errors, and returns their ids."""

    @app.handler("urn:x")
    def reject(data):
        raise Reject(data["error"])

    def fail(*errors):
        ids = app.publish_many("urn:x", [{"error": error} for error in errors])
        app.run(max_messages=len(ids))
        return ids

    return fail


@pytest.fixture
def report(app):
    """Stores what a worker of `queue` would have left so many seconds ago."""

    def report(queue, ago, *, has_stopped=False, is_burst=False, dead_letter_queue=None):
        store = app.features.state("a test")
        seen_at = store.now() - ago
        value = records.QueueRecord(dead_letter_queue or f"{queue}.dlq", seen_at, not is_burst)
        store.commit([[Put(records.queue_key(queue), records.QUEUES.encode(value), 60)]])
        if not has_stopped:
            value = records.WorkerRecord("host", ago, "1", [queue], 1, 1, 0, seen_at, 0, [])
            store.commit([[Put(records.worker_key(str(ago)), records.WORKERS.encode(value), 60)]])

    return report
