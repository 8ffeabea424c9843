"""SQS has one count for retries, releases and lease expiries, and only the last may isolate."""

import time

import pytest

from babelqueue import current_job
from babelqueue.core.context import current_call
from babelqueue.core.messages import Action, Settlement
from babelqueue.testing.contract.rig import PATIENCE
from babelqueue.transports.sqs import mapping
from babelqueue.worker import crash_counts
from babelqueue.worker.isolation import SUSPECT_LAPSES
from tests.contract.stage import URN, fail
from tests.support import wait_until

pytestmark = [
    pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"]),
    pytest.mark.parametrize("has_store", [True, False], ids=["store", "no store"]),
]


@pytest.fixture
def state(has_store, tmp_path):
    return f"sqlite:///{tmp_path}/shared.db" if has_store else None


@pytest.fixture(autouse=True)
def local_files(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "local"))
    return tmp_path / "local"


@pytest.fixture
def a_day_later(monkeypatch):
    """So that every earlier receive had the time to be a lease expiry."""
    bound = mapping.most_lease_expiries
    monkeypatch.setattr(
        mapping, "most_lease_expiries", lambda each, lease, now: bound(each, lease, now + 86_400)
    )


@pytest.fixture
def requests(stage, spied, spy):
    """The kinds of request that the stage's apps make from now on."""
    stage.transport = spied.transport
    return lambda: {name for name, _ in spy.calls}


WORKER_REQUESTS = {
    "get_queue_url",
    "receive_message",
    "change_message_visibility_batch",
    "delete_message_batch",
    "send_message_batch",
}


@pytest.mark.usefixtures("a_day_later")
def test_retries_that_move_between_workers_are_no_suspects(stage, state, local_files, requests):
    seen = []

    def note_and_fail(data):
        seen.append(current_call.get().delivery.lapses)
        fail(data)

    stage.publish(1)
    for _ in range(10):
        with stage.app(note_and_fail, max_attempts=10, state=state) as app:
            app.consume(max_messages=1, timeout=PATIENCE)
    block = stage.dead_letter()["dead_letter"]
    assert (block["attempts"], block["error"]) == (10, "the handler failed")
    assert seen == [0] * 10
    assert not local_files.exists()
    assert requests() <= WORKER_REQUESTS


@pytest.mark.usefixtures("a_day_later")
def test_a_message_released_as_unknown_runs_once_it_has_a_handler(
    stage, state, has_store, spy, requests, monkeypatch
):
    monkeypatch.setattr("babelqueue.worker.policy.MIN_RELEASE_DELAY", 0)
    stage.publish(1)
    app = stage.app(on_unknown_urn="release", state=state)
    app.register("urn:test:another", fail)
    stop = stage.run(app)
    wait_until(lambda: len(spy.entries("change_message_visibility_batch")) >= 20)
    stop()
    seen = []
    stop = stage.work(lambda data: seen.append(current_call.get().delivery.lapses), state=state)
    wait_until(lambda: seen)
    stop()
    assert seen[0] < SUSPECT_LAPSES or not has_store
    stage.dead.assert_empty()
    assert requests() <= WORKER_REQUESTS


@pytest.mark.parametrize("lease", [1])
def test_sigterm_and_then_sigkill_never_make_a_dead_letter(stage, state):
    stage.publisher.publish(URN, {"n": 1, "gated": True})
    for deploy in range(1, 7):  # One more than it takes to dead-letter a killer.
        worker = stage.spawn("work", max_attempts=1, state=state)
        wait_until(lambda deploy=deploy: len(stage.journal("started")) >= deploy)
        worker.terminate()
        time.sleep(0.5)  # the process manager's grace period
        worker.kill()
    stage.open_gate_of_spawned_workers()
    stage.spawn("work", max_attempts=1, state=state)
    wait_until(lambda: stage.journal("finished") == [1])


@pytest.mark.parametrize("lease", [1])
def test_a_killer_is_the_only_dead_letter(stage, state, has_store, fifo, local_files):
    concurrency, good = (1, 20) if fifo else (4, 200)
    stage.publisher.publish_many(URN, [{"n": n, "kills": n == 10} for n in range(good + 1)])
    # Without a store, the two retries that three attempts allow are not taken for expiries.
    most_deaths = (5 if fifo else 6) + (0 if has_store else 2)
    workers = []

    def supervise_until_done():
        if not workers or workers[-1].poll() is not None:
            assert len(workers) <= most_deaths
            workers.append(stage.spawn("work", concurrency=concurrency, state=state))
        return stage.publisher.stats().dead and len(set(stage.journal("finished"))) == good

    wait_until(supervise_until_done, timeout=90)
    workers[-1].terminate()
    assert workers[-1].wait(PATIENCE) == 0
    record = stage.dead_letter()
    assert (record["data"]["n"], "died" in record["dead_letter"]["error"]) == (10, True)
    stage.dead.assert_empty()
    assert local_files.exists() != has_store
    if fifo:
        assert stage.journal("finished") == sorted(stage.journal("finished"))


@pytest.fixture
def no_give_backs(monkeypatch):
    """On a busy machine, what a poll has found can go back untaken, which adds a receive."""
    monkeypatch.setattr("babelqueue.transports.sqs.receiver.UNTAKEN_SECONDS", PATIENCE)


def receive_without_failing(stage, times):
    """As workers do that are stopped or killed before its handler ends."""
    for _ in range(times):
        stage.rig.settle(Settlement(Action.RELEASE, stage.rig.take_one()))
    stage.rig.close()


@pytest.mark.usefixtures("no_give_backs")
@pytest.mark.parametrize("failures", [9, 10])
def test_by_default_only_ten_failures_make_a_dead_letter(stage, state, spy, requests, failures):
    attempts = []

    def handler(data):
        attempts.append(current_job().attempt)
        if len(attempts) <= failures:
            fail(data)

    stage.publish(1)
    receive_without_failing(stage, 12)
    stop = stage.work(handler, max_attempts=10, state=state)
    wait_until(lambda: spy.entries("delete_message_batch"))
    stop()
    assert attempts == list(range(1, 11))
    assert stage.publisher.stats().dead == (failures == 10)
    # Further receives would make the next worker suspect it of crashes.
    assert state or not any(
        each["VisibilityTimeout"] == 0 for each in spy.entries("change_message_visibility_batch")
    )


@pytest.mark.usefixtures("no_give_backs")
def test_workers_that_each_see_one_failure_still_give_up(stage, state, monkeypatch):
    monkeypatch.setattr(crash_counts, "_MAX_EXCUSED_RECEIVES", 2)
    monkeypatch.setattr(crash_counts, "_REMEMBERED_MESSAGES", 0)
    stage.publish(1)
    for _ in range(10 if state else 12):
        with stage.app(fail, max_attempts=10, state=state) as app:
            wait_until(lambda: app.consume(max_messages=1))
    assert stage.dead_letter()["dead_letter"]["attempts"] == 10
