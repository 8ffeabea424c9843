import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue import BabelQueue, Reject, Snooze
from babelqueue.admin.history import OTHER_URNS, Totals, read_history
from babelqueue.core.messages import Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import TransportError
from babelqueue.worker.monitoring.activity import QueueCounts
from babelqueue.worker.monitoring.history import MAX_URNS, HistoryWriter

pytestmark = pytest.mark.usefixtures("patient_with_the_store")


def outcomes(history):
    return {urn: (it.handled, it.failed) for urn, it in history.by_urn.items()}


def published_ago(app, seconds, attempts=0, delay=0):
    meta = {"created_at": int((time.time() - seconds) * 1000)}
    body = {"job": "urn:x", "data": {}, "meta": meta, "attempts": attempts}
    app.transport.send([Outgoing(app.queue, json.dumps(body).encode(), Summary(), delay=delay)])


@pytest.mark.parametrize("is_async", [False, True])
def test_each_outcome_is_counted_by_queue_and_urn(app, is_async):
    snoozes = [Snooze(0)]

    def handle(data):
        if data.get("fails"):
            raise ValueError
        if data.get("snoozes") and snoozes:
            raise snoozes.pop()

    async def handle_async(data):
        await asyncio.sleep(0)
        handle(data)

    def reject(data):
        raise Reject("no")

    app.register("urn:a", handle_async if is_async else handle)
    app.register("urn:b", reject)
    app.publish_many("urn:a", [{}, {"fails": True}, {"snoozes": True}])
    app.publish("urn:b", {}, queue="emails")
    app.transport.publish("emails", "not JSON")
    app.run(["default", "emails"], max_messages=8, timeout=2)
    assert outcomes(read_history(app, "default")) == {"urn:a": (2, 3)}
    assert outcomes(read_history(app, "emails")) == {"urn:b": (0, 1), OTHER_URNS: (0, 1)}
    for span in ("hour", "day"):
        totals = read_history(app, span=span).totals
        assert (totals.handled, totals.failed) == (2, 5)
    assert outcomes(read_history(app, urn="urn:b")) == {"urn:b": (0, 1)}


def test_threads_and_heartbeats_lose_no_count(app, quick_heartbeats):
    app.register("urn:x", lambda data: None)
    app.publish_many("urn:x", [{}] * 20_000)
    app.run(max_messages=20_000, concurrency=8)
    assert read_history(app).totals.handled == 20_000


def test_the_wait_is_that_of_first_attempts_and_the_run_is_timed(app):
    app.register("urn:x", lambda data: time.sleep(0.02))
    published_ago(app, 100)
    published_ago(app, 300)
    published_ago(app, 9000, attempts=1)
    app.run(max_messages=3)
    totals = read_history(app).totals
    assert 200 <= totals.mean_wait < 260
    assert 0.02 <= totals.mean_run < 20


@pytest.mark.parametrize("server", ["memory", "redis"])
def test_time_in_which_the_queue_was_empty_is_no_wait(server, server_url, queue, monkeypatch):
    reserved, was_found_empty = QueueCounts.reserved, threading.Event()

    def publish_once_found_empty(counts, deliveries, limit):
        reserved(counts, deliveries, limit)
        if not (deliveries or was_found_empty.is_set()):
            was_found_empty.set()
            published_ago(app, 3600, delay=0.05)  # as at the end of an hour's delay

    monkeypatch.setattr(QueueCounts, "reserved", publish_once_found_empty)
    with BabelQueue("memory://" if server == "memory" else server_url(server), queue=queue) as app:
        app.register("urn:x", lambda data: None)
        app.publish("urn:x", {})
        assert app.run(max_messages=2, timeout=None) == 2
        assert read_history(app, queue).totals.mean_wait < 60


def test_any_number_of_urns_makes_a_bounded_record_that_keeps_the_busiest(app):
    app.register("urn:busy", lambda data: None)
    app.publish_many("urn:busy", [{}] * 5)
    for urn in [*(f"urn:{number}" for number in range(400)), "urn:" + "x" * 5000]:
        app.register(urn, lambda data: None)
        app.publish(urn, {})
    app.run(max_messages=406)
    history = read_history(app)
    assert len(history.by_urn) == MAX_URNS
    assert (history.by_urn["urn:busy"].handled, history.totals.handled) == (5, 406)


def test_workers_that_race_for_a_record_are_all_counted(app):
    store = app.features.state("a test")

    def work(_):
        writer = HistoryWriter()
        for _ in range(20):
            writer.add("q", {"urn:x": Totals(handled=1)}, store.now())
            writer.write(store, store.now(), [])
        return writer

    with ThreadPoolExecutor(6) as pool:
        writers = list(pool.map(work, range(6)))
    for writer in writers:
        writer.write(store, store.now(), [])
    assert read_history(app, "q").totals.handled == 120


def test_a_write_whose_answer_was_lost_counts_once(app, monkeypatch):
    store, writer = app.features.state("a test"), HistoryWriter()
    commit = store.commit

    def lose_the_answer(groups, durable):
        commit(groups)
        raise TransportError("timed out")

    writer.add("q", {"urn:x": Totals(handled=3)}, store.now())
    with monkeypatch.context() as patch, pytest.raises(TransportError):
        patch.setattr(store, "commit", lose_the_answer)
        writer.write(store, store.now(), [])
    writer.add("q", {"urn:x": Totals(handled=4)}, store.now())
    writer.write(store, store.now(), [])
    assert read_history(app, "q").totals.handled == 7


def test_counts_land_in_their_own_period_and_old_ones_only_in_the_day(app):
    store, writer = app.features.state("a test"), HistoryWriter()
    now = store.now()
    for ago, handled in ((600, 1), (3 * 3600, 10), (2 * 86_400, 100)):
        writer.add("q", {"urn:x": Totals(handled)}, now - ago)
    writer.write(store, now, [])
    hour, day = read_history(app, "q"), read_history(app, "q", "day")
    assert (len(hour.periods), hour.step, len(day.periods), day.step) == (60, 60, 96, 900)
    assert [it.start for it in hour.periods if it.totals.runs] == [(now - 600) // 60 * 60]
    assert (hour.totals.handled, day.totals.handled) == (1, 11)
