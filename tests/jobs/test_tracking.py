import asyncio
import functools
import logging
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest

from babelqueue import (
    BabelQueue,
    BabelQueueError,
    EnvelopeCodec,
    JobCancelled,
    JobFailed,
    Progress,
    Reject,
    ResultUnavailable,
    Snooze,
    current_job,
    idempotency,
)
from babelqueue.core.middleware import Middleware
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, TransportError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.jobs.admission import Admission
from babelqueue.jobs.tracking import waiters
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, job_key
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.redrive import describe, redrive
from babelqueue.state import thread as state_thread
from babelqueue.state.base import Put
from babelqueue.testing import drain
from tests.servers.base import free_port
from tests.servers.proxy import Proxy
from tests.support import wait_until

URN = "urn:test:tracked"


@dataclass
class Report:
    total: Decimal


class Model(pydantic.BaseModel):
    names: list[str]


def tracked(app, function, **options):
    return app.job(URN, track=True, **options)(function)


def in_state(handle, state):
    return wait_until(lambda: (status := handle.status()).state == state and status)


def test_a_job_is_followed_from_another_app(site):
    worker, gate, started = site.app(), site.gate(), threading.Event()

    def export(data) -> Report:
        current_job().progress(3, 10, "rendering")
        started.set()
        gate.wait()
        return Report(Decimal("0.10"))

    job = tracked(worker, export)
    handle = (other := site.app()).job_handle(other.publish(URN, {}, track=True))
    assert (handle.status().state, handle.status().urn) == ("queued", URN)
    site.work(worker)
    started.wait()
    assert (handle.status().state, handle.status().attempts) == ("running", 1)
    assert wait_until(lambda: handle.status().progress) == Progress(3, 10, "rendering")
    with pytest.raises(TimeoutError, match="still running"):
        handle.result(0.05)
    gate.set()
    assert handle.result(30) == {"total": "0.10"}
    assert job.handle(handle.id).result(0) == Report(Decimal("0.10"))
    status = handle.status()
    assert status.has_ended and status.started_at <= status.finished_at
    assert not handle.cancel()


def test_a_backlog_shares_its_round_trips_and_every_result_is_kept(site, monkeypatch):
    app = site.app()
    handles = tracked(app, lambda data: data["n"]).enqueue_many({"n": n} for n in range(3_000))
    store, commits = app.features.state("a test"), []
    commit = store.commit
    monkeypatch.setattr(store, "commit", lambda *a, **k: commits.append(1) or commit(*a, **k))
    assert app.run(max_messages=3_000, timeout=None) == 3_000
    assert len(commits) < 1_000
    assert [handle.result(0) for handle in handles[::100]] == list(range(0, 3_000, 100))


def test_the_result_of_an_ended_job_does_not_wait_for_the_next_poll(local, monkeypatch):
    monkeypatch.setattr(waiters, "_READ_EVERY", 600)
    app = local.app()
    handles = app.job(URN, track=True)(lambda data: data["n"]).enqueue_many([{"n": 0}, {"n": 1}])
    drain(app)
    for handle in handles:
        with app.features.require("a test").waiters.waiting_for(job_key(handle.id)) as ended:
            assert ended.result(30).state == "succeeded"


def test_an_unseen_id_is_unknown_and_a_foreign_job_is_tracked_from_its_first_run(local):
    app = local.app()
    tracked(app, lambda data: 7)
    envelope = EnvelopeCodec.make(URN, {}, queue=app.queue)
    app.transport.publish(app.queue, EnvelopeCodec.encode(envelope))
    handle = app.job_handle(envelope["meta"]["id"])
    assert handle.status().state == "unknown"
    drain(app)
    assert handle.result(0) == 7


def test_failures_are_shown_and_a_redrive_revives_the_job(site):
    app, works = site.app(max_attempts=2), []
    handle = tracked(app, lambda data: works[0]).enqueue({})
    drain(app, max_messages=1, raise_errors=False)
    status = handle.status()
    assert (status.state, status.attempts) == ("retrying", 1)
    assert status.error == "IndexError: list index out of range"
    drain(app, raise_errors=False, timeout=0.2)
    with pytest.raises(JobFailed, match="IndexError"):
        handle.result(0)
    works.append("mended")
    operator = site.app()
    assert redrive(operator.transport, app.dead_letter_queue_of(app.queue)).redriven == 1
    assert handle.status().state == "queued"
    drain(app, max_messages=1)
    assert (handle.result(0), handle.status().error) == ("mended", None)


def test_a_redrive_reads_no_record_unless_a_tracked_job_has_failed(monkeypatch):
    with BabelQueue("memory://", max_attempts=1) as app:
        tracked(app, lambda data: 1).enqueue({})
        app.job("urn:test:untracked")(lambda data: 1 / 0).enqueue({})
        drain(app, raise_errors=False)
        state, read = app.features.state("a test"), []
        monkeypatch.setattr(state, "get", lambda keys: read.extend(keys) or [None] * len(keys))
        assert redrive(app.transport, app.dead_letter_queue_of(app.queue)).redriven == 1
        assert not read


@pytest.mark.parametrize("broker", ["memory://", "memory://?like=redis"])
def test_a_job_whose_ttl_ends_has_failed(broker):
    with BabelQueue(broker, state="memory://") as app:
        handle = tracked(app, lambda data: 1).enqueue({}, ttl=0.001)
        time.sleep(0.01)
        drain(app)
        with pytest.raises(JobFailed, match="ttl"):
            handle.result(30)


def test_a_payload_of_the_wrong_type_fails_its_job(local):
    def handler(data: Report): ...

    handle = tracked(app := local.app(), handler).enqueue({})
    drain(app, raise_errors=False)
    assert "total: missing" in handle.status().error


def test_a_publish_that_fails_or_rolls_back_leaves_nothing(local, monkeypatch):
    app = local.app(url=f"redis://127.0.0.1:{free_port()}", state=local.url)
    ids = []
    monkeypatch.setattr(app.transport, "check", lambda message: ids.append(message.summary.id))
    with pytest.raises(TransportError):
        app.publish(URN, {}, track=True)
    app = local.app()
    with pytest.raises(KeyError), app.transaction():
        ids.append(app.publish(URN, {}, track=True))
        raise KeyError
    assert [app.job_handle(id).status().state for id in ids] == ["unknown"] * 2


@pytest.mark.parametrize(
    ("result", "why"),
    [(object(), "object"), ({"x": float("nan")}, "result"), ("x" * 2**20, "1,048,576 bytes")],
    ids=["object", "nan", "large"],
)
def test_a_result_that_cannot_be_stored_is_reported_and_does_not_rerun_the_job(local, result, why):
    handle = tracked(app := local.app(), lambda data: result).enqueue({})
    assert drain(app) == 1
    assert handle.status().state == "succeeded"
    with pytest.raises(ResultUnavailable, match=why):
        handle.result(0)


def test_async_forms_and_a_pydantic_result(local):
    async def handler(data) -> Model:
        return Model(names=[data["name"]])

    job = tracked(app := local.app(concurrency=50), handler)
    local.work(app)

    async def main():
        handles = await asyncio.gather(*[job.aenqueue({"name": str(n)}) for n in range(300)])
        handles += await job.aenqueue_many([{"name": "300"}])
        before = threading.active_count()
        waiting = asyncio.gather(*[handle.aresult(30) for handle in handles])
        await asyncio.sleep(0)
        assert threading.active_count() < before + 10
        assert await waiting == [Model(names=[str(n)]) for n in range(301)]
        assert (await handles[0].astatus()).state == "succeeded"
        late = await job.aenqueue({}, delay=60)
        assert await late.acancel()
        with pytest.raises(JobCancelled):
            await late.aresult(30)

    asyncio.run(main())


def test_records_expire(site):
    handle = tracked(app := site.app(keep_results=0.5), lambda data: 1).enqueue({}, delay=0.05)
    app.run(max_messages=1, timeout=None)
    in_state(handle, "unknown")


def test_an_app_that_encrypts_stores_no_text_in_the_clear(local):
    app = local.app(schemas=EncryptedFields({}, AesGcmCipher(b"k" * 32)))

    def handler(data):
        current_job().progress(1, message="secret")
        if data:
            raise Reject("secret")
        return "secret"

    good, bad = tracked(app, handler).enqueue_many([{}, {"fail": 1}])
    drain(app, raise_errors=False)
    stored = app.features.state("a test").get([job_key(good.id), job_key(bad.id)])
    assert not any(b"secret" in record.value for record in stored)
    assert (good.result(0), bad.status().error) == ("secret", "Reject: secret")
    assert good.status().progress.message == "secret"
    with pytest.raises(ResultUnavailable, match="no key"):
        local.app().job_handle(good.id).result(0)


def test_a_cancelled_job_never_runs_and_is_no_dead_letter(site):
    ran = []
    job = tracked(app := site.app(), ran.append)
    cancelled, _ = job.enqueue_many([{"n": 1}, {"n": 2}])
    assert cancelled.cancel() and cancelled.status().state == "cancelled"
    tracked(restarted := site.app(), ran.append)
    restarted.run(max_messages=2, timeout=None)
    assert (ran, app.stats().ready, app.stats().dead) == ([{"n": 2}], 0, 0)
    with pytest.raises(JobCancelled):
        cancelled.result(0)


def test_a_prefetched_job_is_queued_and_can_be_cancelled(site):
    ran, blocked, gate = [], threading.Event(), site.gate()

    def handler(data):
        ran.append(data["n"])
        if data["n"] == 600:
            blocked.set()
            gate.wait()

    handles = tracked(app := site.app(), handler).enqueue_many({"n": n} for n in range(700))
    site.work(app)
    blocked.wait()
    assert handles[601].status().state == "queued"
    assert handles[601].cancel()
    in_state(handles[600], "running")
    gate.set()
    handles[-1].result(30)
    assert ran == [n for n in range(700) if n != 601]


def test_cancelling_a_running_async_job_spares_the_next(site):
    cleaned_up = []

    async def handler(data):
        try:
            await asyncio.sleep(data["seconds"])
        finally:
            cleaned_up.append(data["seconds"])
        return "done"

    first, second = tracked(app := site.app(), handler).enqueue_many(
        [{"seconds": 60}, {"seconds": 0.1}]
    )
    site.work(app)
    in_state(first, "running")
    assert first.cancel()
    assert second.result(30) == "done"
    assert (first.status().state, cleaned_up, app.stats().dead) == ("cancelled", [60, 0.1], 0)


@pytest.mark.parametrize(
    ("ending", "state"),
    [("returns", "succeeded"), ("raises", "cancelled"), ("unaware", "cancelled")],
)
def test_a_plain_job_decides_how_it_ends_once_cancelled(local, ending, state):
    gate, runs = local.gate(), []

    def handler(data):
        runs.append(1)
        wait_until(lambda: gate.is_set() if ending == "unaware" else current_job().is_cancelled)
        if ending != "returns":
            raise Reject("stopped")

    handle = tracked(app := local.app(), handler).enqueue({})
    stop = local.work(app)
    in_state(handle, "running")
    assert handle.cancel()
    gate.set()
    in_state(handle, state)
    stop()
    assert (runs, app.stats().ready, app.stats().dead) == ([1], 0, 0)


def test_a_cancellation_does_not_hit_a_later_job_with_the_same_id(local):
    job = tracked(app := local.app(), lambda data: data["n"])
    assert app.job_handle("own").cancel(even_if_unknown=True)
    for n in range(2):
        time.sleep(0.005)
        handle = job.enqueue({"n": n}, id="own", on_conflict="replace")
        assert handle.status().state == "queued"
        drain(app)
        assert handle.result(0) == n


def test_a_job_that_was_not_recorded_can_be_cancelled(local):
    job = tracked(app := local.app(), lambda data: 1 / 0)
    handle = job.enqueue({}, track=False)
    assert handle.cancel()
    drain(app)
    assert handle.status().state == "cancelled"


def test_a_repeat_of_a_job_that_succeeded_is_skipped_but_other_bytes_run(local):
    ran = []
    tracked(app := local.app(), ran.append)
    envelope = EnvelopeCodec.make(URN, {"n": 1}, queue=app.queue)
    for n in (1, 1, 2):
        app.transport.publish(app.queue, EnvelopeCodec.encode(envelope | {"data": {"n": n}}))
    assert drain(app) == 3
    assert ran == [{"n": 1}, {"n": 2}]


def test_a_repeat_of_an_earlier_attempt_is_skipped_once_the_retry_has_succeeded(local):
    app, attempts = local.app(), []

    @app.job(URN, track=True)
    def fails_once(data):
        attempts.append(current_job().attempt)
        assert len(attempts) > 1

    first_attempt = EnvelopeCodec.encode(EnvelopeCodec.make(URN, {}, queue=app.queue))
    for deliveries in (2, 1):
        app.transport.publish(app.queue, first_attempt)
        app.run(max_messages=deliveries, timeout=None)
    assert attempts == [1, 2]


def test_a_snoozed_job_does_not_go_back_to_queued(local):
    def handler(data):
        raise Snooze(60)

    handle = tracked(app := local.app(), handler).enqueue({})
    app.run(max_messages=1)
    assert (handle.status().state, handle.status().error, app.stats().delayed) == (
        "retrying",
        None,
        1,
    )


WORKER = """
import sys
from babelqueue import BabelQueue
app = BabelQueue(sys.argv[1], queue=sys.argv[2])
@app.job("urn:test:tracked", track=True)
def slow(data):
    print("started", flush=True)
    sys.stdin.readline()
    return "from the stale worker"
app.run(max_messages=1, timeout=None)
"""


def test_a_stalled_worker_is_not_running_and_overwrites_nothing(local, redis_url):
    app, gate = local.app(url=redis_url), local.gate()
    handle = tracked(app, lambda data: gate.wait() and "fresh").enqueue({})
    command = [sys.executable, "-c", WORKER, f"{redis_url}?retry_after=2", app.queue]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stale:
        try:
            stale.stdout.readline()
            stale.send_signal(signal.SIGSTOP)
            assert "died or stalled" in in_state(handle, "retrying").error
            local.work(app)
            in_state(handle, "running")
            stale.send_signal(signal.SIGCONT)
            stale.communicate(b"\n", timeout=30)
        finally:
            stale.kill()
    assert handle.status().state == "running"
    gate.set()
    assert handle.result(30) == "fresh"


@pytest.mark.parametrize("outage", ["silence", "refusal"])
def test_tracked_jobs_wait_for_the_store_and_others_flow(
    local, redis_url, outage, caplog, monkeypatch
):
    monkeypatch.setattr(state_thread, "PATIENCE", 2)
    attempts, plain, gate = [], [], local.gate()
    with Proxy(redis_url) as proxy:
        app = local.app(state=proxy.url + "?socket_timeout=3", concurrency=2, max_attempts=1)
        job = tracked(app, lambda data: attempts.append(current_job().attempt) or gate.wait())
        app.register("urn:plain", plain.append)
        running = job.enqueue({})
        stop = local.work(app)
        wait_until(lambda: attempts)
        store = app.features.state("a test")
        with pytest.MonkeyPatch.context() as patch:
            if outage == "silence":
                proxy.silence()
            else:
                patch.setattr(store, "_using", refuse)
            gate.set()
            wait_until(lambda: "need the state store must wait" in caplog.text)
            producer = local.app(state=redis_url)
            waiting = producer.job_handle(producer.publish(URN, {}, track=True))
            app.publish_many("urn:plain", [{}] * 50)
            wait_until(lambda: len(plain) == 50)
            assert attempts == [1]
        proxy.restore()
        assert (running.result(60), waiting.result(60)) == (True, True)
        stop()
    assert (attempts, app.stats().dead) == ([1, 1], 0)
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def test_messages_with_no_handler_do_not_pile_up_while_the_store_is_down(local, caplog):
    app, plain = local.app(state="memory://", max_attempts=1), []
    tracked(app, lambda data: None)
    app.register("urn:plain", plain.append)
    ids = app.publish_many("urn:unknown", [{}] * 30, track=True)
    store = app.features.state("a test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "get", refuse)
        patch.setattr(store, "commit", refuse)
        local.work(app)
        wait_until(lambda: "need the state store must wait" in caplog.text)
        app.publish_many("urn:unknown", [{}] * 100)
        app.publish("urn:plain", {})
        wait_until(lambda: plain and app.stats().in_flight <= 30)
        assert app.stats().dead == 0
    wait_until(lambda: app.stats().dead == 130)
    assert {app.job_handle(id).status().state for id in ids} == {"failed"}


def refuse(*arguments):
    raise TransportError("the store is down")


def test_what_needs_a_store_is_refused_without_one():
    with BabelQueue("amqp://127.0.0.1") as app:
        for use in (
            lambda: tracked(app, print),
            lambda: app.publish(URN, {}, track=True),
            lambda: app.publish(URN, {}, debounce_key="k"),
            lambda: app.job_handle("id"),
            app.batch,
            app.pause,
        ):
            with pytest.raises(ConfigurationError, match="state="):
                use()


def test_the_handle_of_an_untracked_job_says_what_is_missing(local):
    handle = local.app().job(URN)(lambda data: None).enqueue({})
    with pytest.raises(ConfigurationError, match="track=True"):
        handle.status()


def test_each_subscriber_has_its_own_status(local):
    app = local.app(queue="events", subscribers={"events": ["a", "b"]})
    handle = tracked(app, lambda data, meta: meta["subscriber"]).enqueue({})
    drain(app, "events.a")
    assert app.job_handle(handle.id, subscriber="a").result(0) == "a"
    assert app.job_handle(handle.id, subscriber="b").status().state == "queued"
    with pytest.raises(ConfigurationError, match="subscriber="):
        handle.status()


@pytest.mark.parametrize("message", [None, 7])
def test_progress_takes_other_kinds_of_number(local, message):
    class Float64(float):
        pass

    app = local.app()
    handle = tracked(app, lambda data: current_job().progress(Float64(0.5), True, message)).enqueue(
        {}
    )
    drain(app)
    assert handle.status().progress == Progress(0.5, 1, "7" if message else "")


def test_an_idempotent_job_has_its_result(local):
    app = local.app()
    handle = tracked(app, idempotency.wrap(idempotency.InMemoryStore(), lambda data: 7)).enqueue({})
    drain(app)
    assert handle.result(0) == 7


@pytest.mark.parametrize("timeout", [None, 60])
def test_an_async_job_under_a_plain_decorator_is_cancelled(local, timeout):
    async def wait(data):
        await asyncio.sleep(20)

    wrapper = functools.wraps(wait)(lambda data: wait(data))
    handle = tracked(app := local.app(), wrapper, timeout=timeout).enqueue({})
    local.work(app)
    in_state(handle, "running")
    handle.cancel()
    with pytest.raises(JobCancelled):
        handle.result(15)


def delay_the_claim(monkeypatch, wait):
    claim = Tracker.claim
    monkeypatch.setattr(Tracker, "claim", lambda *arguments: [wait(), claim(*arguments)])


def test_a_job_whose_claim_was_slow_is_still_watched(local, monkeypatch):
    delay_the_claim(monkeypatch, lambda: time.sleep(0.6))
    gate = local.gate()
    job = tracked(app := local.app(), lambda data: current_job().progress(1) or gate.wait())
    handle = job.enqueue({})
    local.work(app)
    wait_until(lambda: handle.status().progress)
    gate.set()


def test_a_claim_that_comes_after_its_job_went_back_does_not_say_running(local, monkeypatch):
    monkeypatch.setattr(state_thread, "PATIENCE", 0.5)
    delay_the_claim(monkeypatch, (gate := local.gate()).wait)
    handle = tracked(app := local.app(), lambda data: 1, delivery="at-most-once").enqueue({})
    drain(app)
    monkeypatch.setattr(state_thread, "PATIENCE", 20)
    gate.set()
    app.middlewares.stop()
    wait_until(lambda: not any(each.ended for each in coordinators(app)))
    assert handle.status().state == "queued"
    drain(app)
    assert handle.result(0) == 1


def coordinators(app):
    return [each._coordinator for each in app.middlewares.members if isinstance(each, Admission)]


def test_a_quick_job_in_a_backlog_is_claimed_if_it_is_at_most_once(local):
    app, states = local.app(), []

    def note_state(data):
        states.append(app.job_handle(current_job().id).status().state)

    tracked(app, note_state, delivery="at-most-once").enqueue_many([{}] * 100)
    app.run(max_messages=100, timeout=None)
    assert set(states) == {"running"}


def test_quick_jobs_that_snooze_in_a_backlog_are_retrying(local):
    def snooze(data):
        raise Snooze(60)

    handles = tracked(app := local.app(), snooze).enqueue_many([{}] * 200)
    app.run(max_messages=200, timeout=None)
    assert {handle.status().state for handle in handles} == {"retrying"}


def test_a_job_that_is_received_and_released_can_be_received_again(local):
    handle = tracked(app := local.app(), lambda data: None).enqueue({})
    with app.receive(timeout=5) as message:
        message.release()
    assert handle.status().state == "retrying"
    with app.receive(timeout=0) as message:
        assert message


def test_a_worker_that_lost_its_rabbitmq_channel_does_not_revive_a_failed_job(local, server_url):
    def reject(data):
        raise Reject("no")

    ran = []
    stale, successor = (local.app(url=server_url("rabbitmq"), state=local.url) for _ in range(2))
    tracked(stale, ran.append)
    handle = tracked(successor, reject).enqueue({})

    class Freeze(Middleware):
        def handling(self, call, data, proceed):
            call.session.consumer._connection.close()
            wait_until(lambda: drain(successor, raise_errors=False, max_messages=1))
            return proceed(data)

    stale.middlewares.add(Freeze())
    with suppress(BabelQueueError):
        drain(stale, raise_errors=False, max_messages=1, timeout=30)
    assert (ran, handle.status().state) == ([], "failed")


def test_a_failed_job_that_another_sdk_redrives_on_rabbitmq_runs(local, server_url):
    mended = []
    app = local.app(url=server_url("rabbitmq"), state=local.url, max_attempts=1)
    handle = tracked(app, lambda data: mended[0]).enqueue({})
    drain(app, raise_errors=False, max_messages=1, timeout=30)
    assert handle.status().state == "failed"
    mended.append(7)
    with app.transport.admin.scan(app.dead_letter_queue_of(app.queue)) as scan:
        (letter,) = next(iter(scan))
    app.transport.publish(app.queue, describe(letter).body)
    local.work(app)
    wait_until(lambda: handle.status().state == "succeeded")


def test_the_handle_of_one_job_does_not_reach_another(local):
    app = local.app()
    mine = app.job("urn:test:mine", track=True)(lambda data: 1)
    theirs = tracked(app, lambda data: "private")
    recorded, unrecorded = theirs.enqueue({}), theirs.enqueue({}, track=False)
    wrong = mine.handle(recorded.id)
    assert (wrong.status().state, wrong.status().urn, wrong.cancel()) == ("unknown", "", False)
    mine.handle(unrecorded.id).cancel(even_if_unknown=True)
    drain(app)
    assert recorded.result(0) == unrecorded.result(0) == "private"
    with pytest.raises(MessageNotFoundError):
        wrong.result()


def test_cancelling_an_unknown_id_stores_nothing(local):
    job = tracked(app := local.app(), lambda data: 1)
    assert not (job.handle("any").cancel() or app.job_handle("any").cancel())
    assert app.features.state("a test").get([job_key("any")]) == [None]


def test_a_worker_that_wakes_without_its_lease_does_not_revive_a_failed_job(local):
    def reject(data):
        raise Reject("no")

    stale, successor = local.app(url=local.url + "?retry_after=1"), local.app()
    tracked(stale, lambda data: 1 / 0)
    handle = tracked(successor, reject).enqueue({})

    class Freeze(Middleware):
        def handling(self, call, data, proceed):
            wait_until(lambda: drain(successor, raise_errors=False))
            return proceed(data)

    stale.middlewares.add(Freeze())
    drain(stale, raise_errors=False, max_messages=1)
    assert (handle.status().state, successor.stats().dead) == ("failed", 1)


def test_a_wait_for_a_result_ends_though_the_store_is_silent(local, monkeypatch):
    monkeypatch.setattr("babelqueue.jobs.tracking.handle._LAST_READ", 0.05)
    handle, gate = tracked(app := local.app(), lambda data: 1).enqueue({}), local.gate()
    monkeypatch.setattr(
        app.features.state("a test"), "get", lambda keys: gate.wait(20) and refuse()
    )
    for wait in (handle.result, lambda timeout: asyncio.run(handle.aresult(timeout))):
        with pytest.raises(TimeoutError, match="does not answer"):
            wait(0.01)


def test_an_outage_of_the_store_is_not_taken_for_the_death_of_a_worker(local, monkeypatch):
    store = (app := local.app()).features.state("a test")
    job = JobRecord("running", 1, URN, app.queue, alive_until=1, is_at_most_once=True)
    store.commit([[Put(job_key("id"), RECORDS.encode(job), 60)]])
    reads = iter([refuse])
    get = store.get
    monkeypatch.setattr(store, "get", lambda keys: next(reads, get)(keys))
    with pytest.raises(TimeoutError):
        app.job_handle("id").result(0.4)


def test_a_return_type_that_cannot_be_found_is_named(local):
    def handler(data) -> "Missing":  # noqa: F821
        return {}

    handle = tracked(app := local.app(), handler).enqueue({})
    drain(app)
    with pytest.raises(ResultUnavailable, match="Missing"):
        handle.result(0)
