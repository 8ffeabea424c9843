"""Crash isolation under ordinary deploys, and under kills that no message caused."""

import threading
import time
from collections import Counter

import pytest

from babelqueue.core.messages import Action, Settlement
from tests.contract.programs import URN
from tests.contract.stage import across_processes
from tests.support import wait_until

pytestmark = pytest.mark.parametrize("lease", [2])


def start_and_wait(stage, jobs, **options):
    expected = len(stage.journal("started")) + jobs
    worker = stage.spawn("work", **options)
    wait_until(lambda: len(stage.journal("started")) >= expected, timeout=60)
    return worker


@across_processes
def test_sigterm_and_then_sigkill_never_make_a_dead_letter(stage):
    stage.publisher.publish(URN, {"n": 1, "gated": True})
    for _ in range(5):
        worker = start_and_wait(stage, 1, max_attempts=1)
        worker.terminate()
        time.sleep(0.5)  # the process manager's grace period
        worker.kill()
    stage.open_gate_of_spawned_workers()
    stage.spawn("work", max_attempts=1)
    wait_until(lambda: stage.journal("finished") == [1], timeout=60)


@across_processes
def test_after_two_unrelated_kills_jobs_still_run_side_by_side(stage):
    stage.publisher.publish_many(URN, [{"n": n, "gated": True} for n in range(30)])
    for _ in range(2):
        start_and_wait(stage, 30, concurrency=30, max_attempts=1).kill()
    together, met = threading.Barrier(30), []
    stage.work(lambda data: met.append(together.wait()), concurrency=30, max_attempts=1)
    stage.callback(together.abort)
    wait_until(lambda: len(met) == 30, timeout=60)


@across_processes
def test_one_suspect_stops_at_most_one_of_three_busy_workers(stage):
    if not stage.broker.shares_a_queue:
        pytest.skip("a partition has one owner, so a suspect cannot pass from worker to worker")
    stage.publisher.publish(URN, {"n": "suspect", "gated": True})
    for _ in range(3):
        start_and_wait(stage, 1, concurrency=3, max_attempts=1).kill()
    own_queues = [f"{stage.queue}-{name}" for name in "abc"]
    for own in own_queues:  # Now, since nothing renews the suspect's lease meanwhile.
        stage.broker.create_queue(own)
        stage.publisher.publish(URN, {"n": "long"}, queue=own)
    suspect, started, gate = stage.rig.take_one(), Counter(), threading.Event()

    def handle(data):
        started[data["n"]] += 1
        if data["n"] == "long":
            gate.wait()

    def is_busy(count):
        assert stage.rig.consumer.renew([suspect]) == []
        return started["long"] == count

    apps = [stage.app(handle, concurrency=3, max_attempts=1) for _ in range(3)]
    for count, (app, own) in enumerate(zip(apps, own_queues, strict=True), 1):
        stage.run(app, [own, stage.queue])
        stage.callback(gate.set)
        wait_until(lambda count=count: is_busy(count))
    stage.rig.settle(Settlement(Action.RELEASE, suspect))
    stage.rig.close()

    wait_until(lambda: any(app._workers[0].capacity.isolation.waiting for app in apps))
    for own in own_queues:
        stage.publisher.publish_many(URN, [{"n": "short"}] * 5, queue=own)
    wait_until(lambda: started["short"] == 10)
    assert not started["suspect"]
    gate.set()
    wait_until(lambda: (started["suspect"], started["short"]) == (1, 15))
