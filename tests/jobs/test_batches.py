import asyncio
import time
from contextvars import ContextVar

import pytest

from babelqueue import BabelQueueError, Reject, current_job
from babelqueue.admin import browsing, deleting, queues, receipts
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, TransportError
from babelqueue.jobs.batches import records, recovery
from babelqueue.jobs.runs import Member
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.redrive import redrive
from babelqueue.testing import drain, record
from tests.support import wait_until

MEMBER, DONE = "urn:test:member", "urn:test:done"


def with_then(app, member=lambda data: None, **options):
    """Returns what `then` has seen: its data and id, and the counts that it read."""
    seen = []

    def done(data, meta):
        status = current_job().batch.status()
        counts = {name: getattr(status, name) for name in ("succeeded", "failed", "cancelled")}
        assert meta["ext"]["babelqueue"]["ended_batch"] == {"id": status.id, **counts}
        seen.append((data, tuple(counts.values())))

    app.register(DONE, done)
    app.register(MEMBER, member, **options)
    return seen


def fail_if_told(data):
    if data.get("fail"):
        raise Reject("told to")


def refuse(*arguments, **options):
    raise TransportError("it is down")


def test_then_is_published_once_with_the_counts(site):
    seen = []
    for _ in range(3):
        seen.append(with_then(worker := site.app(concurrency=2), fail_if_told))
        site.work(worker)
    with (producer := site.app()).batch(then=DONE, data={"import": 7}) as batch:
        for n in range(2_500):
            batch.add(MEMBER, {"fail": n % 500 == 0})
        wait_until(lambda: batch.status().pending == 0)
        assert (batch.status().state, batch.status().total) == ("open", 2_000)
    handle = producer.batch_handle(batch.id)
    wait_until(lambda: any(seen) and handle.status().state == "finished")
    wait_until(lambda: not (worker.stats().ready or worker.stats().in_flight))
    assert [each for of_one in seen for each in of_one] == [({"import": 7}, (2_495, 5, 0))]


def test_an_empty_batch_fires_at_once(site):
    seen = with_then(app := site.app())
    with app.batch(then=DONE):
        pass
    drain(app, max_messages=1)
    assert seen == [({}, (0, 0, 0))]


def test_a_redelivered_member_counts_once_and_a_retry_does_not_end_it(local):
    runs = []
    seen = with_then(app := local.app(), lambda data: runs.append(1) or 1 / (len(runs) - 1))
    with app.batch(then=DONE) as batch:
        batch.add(MEMBER, {})
        batch.add(MEMBER, {}, delay=60)
    (first,) = app.storage.messages(app.queue, "ready")
    for _ in range(2):
        app.transport.publish(app.queue, first.body)
    app.run(burst=True, timeout=0.2)
    assert (batch.status().succeeded, batch.status().pending, seen) == (1, 1, [])
    drain(app)
    assert seen == [({}, (2, 0, 0))]


def test_a_block_that_raises_never_fires_and_its_members_are_skipped(local):
    ran = []
    seen = with_then(app := local.app(), ran.append)
    with pytest.raises(KeyError), app.batch(then=DONE) as batch:
        for _ in range(1_500):
            batch.add(MEMBER, {})
        raise KeyError
    assert app.run(burst=True, timeout=0.2) == 1_000
    assert (ran, seen, batch.status().state) == ([], [], "abandoned")


def test_a_block_that_swallows_a_failed_send_never_fires(local, monkeypatch):
    app = local.app()
    monkeypatch.setattr(app.transport, "send", refuse)
    with pytest.raises(BabelQueueError, match="incomplete"), app.batch(then=DONE) as batch:
        for _ in range(999):
            batch.add(MEMBER, {})
        with pytest.raises(TransportError):
            batch.add(MEMBER, {})
        monkeypatch.undo()
    assert (app.stats().ready, batch.status().state) == (0, "abandoned")


def test_a_producer_that_dies_leaves_nothing_for_ever(site):
    app = site.app()
    for ttl in (2, 20):  # The first can end before a busy machine has sent the members.
        batch = app.batch(then=DONE, ttl=ttl).__enter__()
        try:
            for _ in range(1_000):
                batch.add(MEMBER, {})
            break
        except BabelQueueError as error:
            assert ttl == 2 and "expired before its block ended" in str(error)
            app.transport.admin.purge(app.queue)
    store = app.features.state("a test")
    wait_until(lambda: not list(store.scan_all("batch", batch.id)))
    assert (batch.status().state, app.stats().ready) == ("unknown", 1_000)


def test_members_add_members_that_count_only_if_their_parent_succeeds(site):
    failed_once = []

    async def member(data):
        for _ in range(3 * bool(data["depth"])):
            await current_job().batch.aadd(MEMBER, {"depth": data["depth"] - 1})
        if not failed_once:
            failed_once.append(1)
            raise KeyError

    seen = with_then(app := site.app(concurrency=5), member)

    async def produce():
        async with app.batch(then=DONE) as batch:
            await batch.aadd(MEMBER, {"depth": 3})
        return batch

    batch = asyncio.run(produce())
    site.work(app)
    assert wait_until(lambda: seen) == [({}, (1 + 3 + 9 + 27, 0, 0))]
    for handle in (batch, app.batch_handle(batch.id)):
        with pytest.raises(BabelQueueError, match="block"):
            handle.add(MEMBER, {})


def test_cancelling_skips_waiting_members_and_stops_running_ones(site):
    started = []

    async def member(data):
        started.append(1)
        await asyncio.sleep(60)

    seen = with_then(app := site.app(), member, track=True)
    with app.batch(then=DONE) as batch:
        ids = [batch.add(MEMBER, {}) for _ in range(5)]
    assert app.job_handle(ids[4]).cancel()
    site.work(app)
    wait_until(lambda: started)
    assert site.app().batch_handle(batch.id).cancel()
    assert (wait_until(lambda: seen), started) == ([({}, (0, 0, 5))], [1])
    assert {app.job_handle(id).status().state for id in ids} == {"cancelled"}


def test_a_then_that_is_repeated_has_the_same_bytes(local, monkeypatch):
    with_then(app := local.app())
    with app.batch(then=DONE, data={"exact": 9007199254740993}, queue="done") as batch:
        batch.add(MEMBER, {})
    send, sent = app.transport.send, []

    def lose_the_first_reply(messages):
        sent.append(messages[0].body)
        return send(messages) if sent[1:] else refuse()

    monkeypatch.setattr(app.transport, "send", lose_the_first_reply)
    local.work(app)
    wait_until(lambda: batch.status().state == "finished" and not app.stats().in_flight)
    assert len(sent) == 2 and sent[0] == sent[1] and b"9007199254740993" in sent[0]


def test_then_keeps_what_the_publishing_hook_added_when_the_batch_began(local):
    app, request_id, seen = local.app(), ContextVar("request_id"), []
    app.on("publishing")(lambda message: message.headers.update(request=request_id.get()))
    app.register(MEMBER, lambda data: None)
    app.register(DONE, lambda data: seen.append(current_job().headers))
    request_id.set("7")
    with app.batch(then=DONE) as batch:
        batch.add(MEMBER, {})
    local.work(app)
    assert wait_until(lambda: seen) == [{"request": "7"}]


def test_members_that_no_handler_sees_have_failed(local):
    seen = with_then(app := local.app(on_unknown_urn="dead_letter"))
    with app.batch(then=DONE) as batch:
        batch.add("urn:nobody", {})
    with_then(worker := local.app(on_unknown_urn="dead_letter"))
    drain(worker, max_messages=1)
    drain(app)
    assert seen == [({}, (0, 1, 0))]


def test_a_redriven_member_corrects_the_counts_and_does_not_fire_again(local):
    mended = []
    seen = with_then(app := local.app(max_attempts=1), lambda data: mended[0])
    with app.batch(then=DONE) as batch:
        batch.add(MEMBER, {})
    drain(app, raise_errors=False)
    mended.append(1)
    redrive(app.transport, app.dead_letter_queue_of(app.queue))
    drain(app)
    assert (seen, batch.status().succeeded, batch.status().failed) == ([({}, (0, 1, 0))], 1, 0)


@pytest.mark.parametrize("settle", [lambda message: None, lambda message: message.ack()])
def test_a_member_that_is_pulled_is_counted(local, settle):
    app = local.app()
    with app.batch() as batch:
        batch.add(MEMBER, {})
    with app.receive() as message:
        settle(message)
    assert (batch.status().state, batch.status().succeeded) == ("finished", 1)


def test_batches_are_listed_newest_first(local):
    app, ids = local.app(), []
    for _ in range(3):
        with app.batch() as batch:
            ids.append(batch.id)
        time.sleep(0.003)
    listed, cursor = records.page(app.features.require("a test").store, "", 2)
    assert [status.id for status in listed] == ids[:0:-1] and cursor


def test_mistakes_are_refused_before_anything_is_sent(local):
    app = local.app()
    with record(app) as sent:
        with pytest.raises(InvalidPayloadError):
            app.batch(then=DONE, data={"x": float("nan")})
        with pytest.raises(ConfigurationError, match="dedupe_key"), app.batch(then=DONE) as batch:
            batch.add(MEMBER, {}, dedupe_key="k")
    assert sent == []


def test_what_a_tracked_member_added_is_counted_before_it_is_known_to_have_succeeded(
    local, monkeypatch
):
    """After a crash at that point it is not run again, so nothing else would count them."""
    app, totals, finish = local.app(), [], Tracker.finish
    with_then(app, lambda data: data and current_job().batch.add(MEMBER, {}), track=True)
    with app.batch() as batch:
        batch.add(MEMBER, {"is_parent": True})
    monkeypatch.setattr(
        Tracker, "finish", lambda *runs: [finish(*runs), totals.append(batch.status().total)]
    )
    drain(app)
    assert (totals, batch.status().succeeded) == ([2, 2], 2)


@pytest.mark.parametrize("is_parent_slow", [False, True])
def test_what_an_uncounted_member_adds_is_not_counted(site, is_parent_slow):
    """A parent sent a child and died. Its second run sent another, and each child added one."""
    app, ok = site.app(), "succeeded"
    store = app.features.require("a test").store
    records.create(store, batch := app.queue, "", b"", 60)
    records.apply(store, [records.Change(batch, sent={"parent": 1}, state="running")])
    ends = [
        ("parent", {"child": 1}),
        ("orphan", {"orphan's child": 1}),
        ("child", {"grandchild": 1}),
        ("orphan's child", {}),
        ("grandchild", {"great-grandchild": 1}),
    ]
    for part, sent in ends[::-1] if is_parent_slow else ends:
        records.apply(store, [records.Change(batch, [(Member(batch, part, 0), ok, sent)])])
    status = app.batch_handle(batch).status()
    assert (status.state, status.succeeded, status.pending) == ("running", 3, 1)


@pytest.mark.parametrize("step", ["records.apply", "finishing.Publisher.send"])
def test_a_worker_publishes_then_for_a_producer_that_died_as_its_block_ended(
    site, monkeypatch, step
):
    seen = with_then(app := site.app())
    monkeypatch.setattr(recovery, "TAKE_OVER_AFTER", 0)
    with monkeypatch.context() as dying, pytest.raises(TransportError):
        dying.setattr(f"babelqueue.jobs.batches.{step}", refuse)
        with app.batch(then=DONE) as batch:
            pass
    monkeypatch.undo()
    app.features.recover_batches(["a queue of another app"])
    assert not app.stats().ready
    site.work(app)
    wait_until(lambda: seen and batch.status().state == "finished")
    assert seen == [({}, (0, 0, 0))]


def test_a_worker_leaves_then_to_a_producer_that_is_publishing_it(local, monkeypatch):
    app, worker = local.app(), local.app()
    send = app.transport.send
    monkeypatch.setattr(recovery, "TAKE_OVER_AFTER", 3600)
    monkeypatch.setattr(
        app.transport, "send", lambda it: worker.features.recover_batches([app.queue]) or send(it)
    )
    with app.batch(then=DONE):
        pass
    assert app.stats().ready == 1
    assert not list(app.features.state("a test").scan_all(*recovery.HANDOVERS_IN))


def test_members_that_an_operator_removes_count_as_cancelled(site):
    seen = with_then(app := site.app())
    with app.batch(then=DONE) as batch:
        for delay in (0, 0, 0, 0, 0, 3600):
            batch.add(MEMBER, {}, delay=delay)
    app.publish(MEMBER, {})
    operator, queue = site.app(), app.queue
    browsing.delete(operator, queue, browsing.page(operator, queue, "ready").messages[0].ref)
    with receipts.pop(operator, queue, then_ack=True):
        pass
    with receipts.pop(operator, queue) as (_, receipt):
        pass
    receipts.ack(operator, queue, receipt)
    assert (batch.status().cancelled, queues.purge(operator, queue)) == (3, 4)
    site.work(app)
    assert wait_until(lambda: seen) == [({}, (0, 0, 6))]


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_a_purge_carries_on_while_a_worker_takes_messages(site, monkeypatch):
    app, count_members = site.app(), deleting.before_deleting
    with app.batch() as batch:
        for _ in range(3):
            batch.add(MEMBER, {})

    def as_a_worker_takes_one(*arguments):
        count_members(*arguments)
        with receipts.pop(app, app.queue):
            pass

    monkeypatch.setattr(deleting, "before_deleting", as_a_worker_takes_one)
    assert queues.purge(app, app.queue) == 2
    assert (app.stats().ready, app.stats().in_flight) == (0, 1)


def test_a_purge_on_kafka_keeps_workers_from_a_queue_that_has_a_batch(local, server_url):
    app = local.app(url=f"{server_url('kafka')}?group_id={local.queue}", state=local.url)
    app.transport.admin.setup(app.queue, f"{app.queue}.dlq")
    ran = []
    with_then(app, ran.append)
    with app.batch() as batch:
        batch.add(MEMBER, {})
    app.publish(MEMBER, {"purged": True}, key="in order")
    assert (queues.purge(app, app.queue), batch.status().cancelled) == (2, 1)
    app.publish(MEMBER, {"purged": False}, key="in order")
    local.work(app)
    wait_until(lambda: {"purged": False} in ran, timeout=60)
    assert ran == [{"purged": False}]


def test_a_member_that_survives_its_deletion_does_not_run_after_then(local, monkeypatch):
    ran = []
    with_then(app := local.app(), ran.append)
    with app.batch() as batch:
        batch.add(MEMBER, {})
    monkeypatch.setattr(app.transport.browser, "delete", refuse)
    with pytest.raises(TransportError):
        browsing.delete(app, app.queue, browsing.page(app, app.queue, "ready").messages[0].ref)
    drain(app)
    assert (ran, batch.status().state, batch.status().cancelled) == ([], "finished", 1)


@pytest.mark.parametrize("has_died", [False, True])
def test_an_at_most_once_member_has_failed_if_its_worker_dies(local, monkeypatch, has_died):
    app, other, gate = local.app(), local.app(), local.gate()
    with_then(app, lambda data: gate.wait(), delivery="at-most-once")
    with app.batch(then=DONE, queue="done") as batch:
        batch.add(MEMBER, {})

    def handovers():
        return list(other.features.state("a test").scan_all(*recovery.HANDOVERS_IN))

    monkeypatch.setattr(recovery, "TAKE_OVER_AFTER", 3600)
    local.work(app)
    wait_until(handovers)
    if has_died:
        store = other.features.require("a test").store
        monkeypatch.setattr(store, "now", lambda: time.time() + 7200)
    other.features.recover_batches([app.queue])
    assert (batch.status().state, batch.status().failed) == (
        ("finished", 1) if has_died else ("running", 0)
    )
    gate.set()
    wait_until(lambda: batch.status().succeeded and not handovers())
    assert app.stats("done").ready == 1
