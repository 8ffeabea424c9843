"""What one job does to its thread, context or process does not reach the next."""

import asyncio
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from babelqueue.testing import adrain, drain
from tests.support import wait_until

tenant = ContextVar("tenant", default=None)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda app: app.run(max_messages=20),
        lambda app: app.run(max_messages=20, concurrency=3),
        drain,
        lambda app: asyncio.run(adrain(app)),
    ],
)
def test_a_job_does_not_see_the_context_variables_of_the_last(app, run, is_async):
    before, after = [], []

    def plain(data):
        before.append(tenant.get())
        tenant.set(data["n"])
        after.append(tenant.get() == data["n"])

    async def on_loop(data):
        before.append(tenant.get())
        tenant.set(data["n"])
        await asyncio.sleep(0)
        after.append(await asyncio.to_thread(tenant.get) == data["n"])

    app.register("urn:x", on_loop if is_async else plain)
    app.publish_many("urn:x", [{"n": n} for n in range(20)])
    run(app)
    assert (before, after, tenant.get()) == ([None] * 20, [True] * 20, None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_child_that_is_terminated_at_once_dies(app, concurrency):
    statuses = []

    def fork_and_terminate(data):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
        child.start()
        child.terminate()
        child.join()
        statuses.append(child.exitcode)

    app.register("urn:x", fork_and_terminate)
    app.publish_many("urn:x", [{}] * 6)
    outside = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        app.run(max_messages=6, concurrency=concurrency)
    finally:
        signal.signal(signal.SIGTERM, outside)
    assert statuses == [-signal.SIGTERM] * 6


@pytest.mark.parametrize("threads_exist", [False, True])
def test_an_early_stop_ends_both_workers_that_start_after_it(app, threads_exist):
    app.register("urn:x", lambda data: None)
    pools = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
    for pool in pools if threads_exist else ():
        pool.submit(int).result()
    app.stop()
    assert [pool.submit(app.run).result(20) for pool in pools] == [0, 0]
    app.publish("urn:x", {})
    assert app.run(max_messages=1) == 1


def test_an_ordinary_stop_does_not_end_a_later_run(app, running):
    app.register("urn:x", lambda data: None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with running(app):
            wait_until(lambda: app.health().ready)
        app.publish("urn:x", {})
        assert pool.submit(app.run, max_messages=1).result(20) == 1


def test_stop_reaches_two_workers_that_start_together_on_one_loop(app):
    async def main():
        app.stop()
        return await asyncio.gather(app.serve("a"), app.serve("b"))

    app.register("urn:x", lambda data: None)
    assert asyncio.run(asyncio.wait_for(main(), 20)) == [0, 0]


def test_a_signal_stops_every_worker_on_the_loop(app):
    async def main():
        serving = [app.serve(queue, handle_signals=True) for queue in "ab"]
        return await asyncio.gather(*serving)

    app.register("urn:x", lambda data: os.kill(os.getpid(), signal.SIGTERM))
    app.publish("urn:x", {}, queue="b")
    assert asyncio.run(asyncio.wait_for(main(), 20)) == [0, 1]
