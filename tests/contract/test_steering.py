"""Snoozing, pausing, the order of queues and the job features, on every broker."""

import time

import pytest

from babelqueue import RateLimit, Snooze, current_job
from tests.support import wait_until

URN = "urn:test:steered"


@pytest.fixture
def state(tmp_path):
    return f"sqlite:///{tmp_path}/steering.db"


def test_a_snooze_uses_no_attempt(stage):
    attempts = []

    def handler(data):
        attempts.append(current_job().attempt)
        if len(attempts) < 3:
            raise Snooze(0.1)
        if len(attempts) == 3:
            raise KeyError

    app = stage.app(max_attempts=2)
    app.register(URN, handler)
    app.publish(URN, {})
    stage.run(app)
    wait_until(lambda: len(attempts) == 4, 60)
    assert attempts == [1, 1, 1, 2]


def test_a_paused_queue_waits_across_restarts_until_it_is_resumed(stage, state, caplog):
    ran = []
    first, second = stage.app(state=state), stage.app(state=state)
    for app in (first, second):
        app.register(URN, ran.append)
    stage.run(first)
    first.publish(URN, {"n": 0})
    wait_until(lambda: ran, 60)
    second.pause()
    wait_until(lambda: "is paused" in caplog.text)
    first.publish(URN, {"n": 1})
    assert second.run(burst=True, timeout=0.3) == 0
    assert (len(ran), second.paused_queues()) == (1, {second.queue})
    second.resume()
    wait_until(lambda: len(ran) == 2, 60)


def test_a_limited_batch_of_tracked_jobs_finishes(stage, state):
    app, starts, ended = stage.app(state=state, concurrency=3, max_attempts=1), [], []

    @app.job(URN, track=True, limits=[RateLimit("4/0.5s")])
    def member(data):
        starts.append(time.monotonic())
        return current_job().attempt

    app.register("urn:done", lambda data: ended.append(current_job().batch.status().succeeded))
    with app.batch(then="urn:done") as batch:
        ids = [batch.add(member, {}) for _ in range(24)]
    stage.run(app)
    assert wait_until(lambda: ended, 90) == [24]
    assert {member.handle(id).result(0) for id in ids} == {1}
    assert min(later - earlier for earlier, later in zip(starts, starts[4:], strict=False)) > 0.4
