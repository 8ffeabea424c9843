"""Each message runs once, though workers are slow, stall, die or are told to stop."""

import os
import signal
import time

import pytest

from babelqueue.testing.contract.rig import LONG_LEASE, PATIENCE
from babelqueue.transports.registry import transport_for
from tests.contract.stage import URN, across_processes, assert_idle
from tests.support import wait_until


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        sum(range(1000))


@pytest.mark.parametrize("lease", [3])
@pytest.mark.parametrize(
    ("spend", "on_loop"),
    [(time.sleep, False), (compute, False), (compute, True)],
    ids=["asleep", "computing", "computing on the event loop"],
)
def test_a_handler_that_outlasts_its_lease_runs_once(stage, lease, spend, on_loop):
    events = []

    def slow(data):
        events.append("started")
        spend(lease + 1.5)
        events.append("finished")

    async def slow_on_loop(data):
        slow(data)

    stops = [stage.work(slow_on_loop if on_loop else slow) for _ in range(2)]
    stage.publish(1)
    wait_until(lambda: "finished" in events)
    for stop in stops:
        stop()
    assert events == ["started", "finished"]
    stage.rig.assert_empty()


@across_processes
@pytest.mark.parametrize("lease", [2])
@pytest.mark.parametrize(
    ("fails", "max_attempts"), [(False, 3), (True, 3), (True, 1)], ids=["ack", "retry", "dead"]
)
def test_a_worker_that_stalled_past_its_lease_changes_nothing(stage, fails, max_attempts):
    stage.publisher.publish(URN, {"n": 1, "gated": True, "fails": fails})
    stalled = stage.spawn("work", max_attempts=max_attempts)
    wait_until(lambda: stage.journal("started"))
    with stage.broker.between_writes():
        stalled.send_signal(signal.SIGSTOP)
        os.waitpid(stalled.pid, os.WUNTRACED)
    successor = stage.rig_on(stage.enter_context(transport_for(stage.broker.url(LONG_LEASE))))
    held = successor.take_one()

    stage.open_gate_of_spawned_workers()
    stalled.send_signal(signal.SIGCONT)
    stalled.terminate()
    assert stalled.wait(PATIENCE) == 0

    assert stage.journal("started") == [1]
    successor.ack(held)
    successor.assert_empty()
    stage.dead.assert_empty()


@across_processes
@pytest.mark.parametrize("lease", [2])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_message_that_kills_its_worker_is_dead_lettered_alone(stage, concurrency):
    stage.publish(*range(100))
    stage.publisher.publish(URN, {"n": -1, "kills": True})
    stage.publish(*range(100, 200))
    workers = [stage.spawn("work", concurrency=concurrency)]

    def supervise_until_done():
        if workers[-1].poll() is not None:
            assert len(workers) <= (5 if concurrency == 1 else 8), "too many deaths"
            workers.append(stage.spawn("work", concurrency=concurrency))
        return stage.publisher.stats().dead and len(set(stage.journal("finished"))) == 200

    wait_until(supervise_until_done, timeout=90)
    workers[-1].terminate()
    assert workers[-1].wait(PATIENCE) == 0
    record = stage.dead_letter()
    assert (record["data"]["n"], record["dead_letter"]["reason"]) == (-1, "failed")
    assert "died" in record["dead_letter"]["error"]
    assert stage.dead.consumer.reserve(1, 0.1) == []


@pytest.mark.parametrize("quick_ones_before", [0, 500], ids=["cold", "after quick jobs"])
def test_short_jobs_do_not_wait_for_a_long_one_on_another_worker(stage, quick_ones_before):
    handler, started, gate = stage.work_with_a_gate("long")
    stage.publish(*["quick"] * quick_ones_before, "long", *["short"] * 5)
    wait_until(lambda: "long" in started)
    stage.work(handler)
    wait_until(lambda: started.count("short") == 5)
    gate.set()


@across_processes
def test_sigterm_finishes_the_running_job_and_frees_the_waiting_ones(stage):
    quick = [{"n": "quick"}] * 200  # so that the worker reserves ahead
    waiting = [{"n": n} for n in range(10)]
    stage.publisher.publish_many(URN, [*quick, {"n": "running", "gated": True}, *waiting])
    worker = stage.spawn("work", shutdown_timeout=100)
    wait_until(lambda: "running" in stage.journal("started"))
    worker.terminate()
    freed = stage.rig.take(10)
    assert worker.poll() is None

    stage.open_gate_of_spawned_workers()
    assert worker.wait(PATIENCE) == 0
    assert stage.journal("finished") == ["quick"] * 200 + ["running"]
    assert all(held.body.endswith(b'"attempts":0}') and not held.lapses for held in freed)
    stage.rig.ack(*freed)
    stage.rig.assert_empty()


@across_processes
def test_sigterm_during_a_long_poll_strands_nothing(stage):
    worker = stage.spawn("work")
    stage.publish(0)
    wait_until(lambda: stage.journal("finished"))
    worker.terminate()
    stage.publish(*range(1, 20))
    assert worker.wait(PATIENCE) == 0
    finished = stage.journal("finished")
    assert sorted(finished + stage.take_numbers(20 - len(finished))) == list(range(20))


@across_processes
def test_a_job_that_outlasts_the_shutdown_timeout_is_released(stage):
    stage.publisher.publish(URN, {"n": 1, "gated": True})
    worker = stage.spawn("work", shutdown_timeout=0.2)
    wait_until(lambda: stage.journal("started"))
    worker.terminate()
    worker.wait(PATIENCE)
    assert stage.take_numbers(1) == [1]


@across_processes
@pytest.mark.parametrize("lease", [3])
def test_a_delay_longer_than_the_lease_runs_once_and_not_early_across_restarts(stage, lease):
    delay, start = lease + 3, time.time()
    stage.publisher.publish(URN, {"n": "delayed"}, delay=delay)
    for n, end in enumerate([signal.SIGTERM, signal.SIGKILL]):
        worker = stage.spawn("work")
        stage.publish(n)
        wait_until(lambda n=n: n in stage.journal("finished"))
        wait_until(lambda: not stage.publisher.stats().in_flight)
        worker.send_signal(end)
        worker.wait(PATIENCE)
    worker = stage.spawn("work")
    stage.publish("last")
    wait_until(lambda: {"last", "delayed"} <= set(stage.journal("finished")))
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    started = stage.journal("started")
    assert started.count("delayed") == 1
    stage.rig.assert_waited(start, delay, until=stage.journal("times")[started.index("delayed")])
    stage.rig.assert_empty()


@pytest.mark.parametrize("on_loop", [False, True], ids=["one lane", "async, 50 lanes"])
def test_an_idle_worker_uses_almost_no_cpu(stage, on_loop):
    handled = []

    async def handle_on_loop(data):
        handled.append(data)

    if on_loop:
        stage.work(handle_on_loop, concurrency=50)
    else:
        stage.work(lambda data: handled.append(data))
    stage.assert_consumes(handled)
    assert_idle()
