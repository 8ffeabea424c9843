import asyncio
import contextvars
import json
import os
import subprocess
import sys
import threading

import pytest

from babelqueue import BabelQueue, InMemoryTransport
from babelqueue.exceptions import (
    BusyError,
    DuplicateIdError,
    PublishError,
    QueueFull,
    TransportError,
)
from tests.support import wait_until


class Gated(InMemoryTransport):
    """Sends to "default" wait for the gate, and payloads marked "bad" are not confirmed."""

    def __init__(self):
        super().__init__()
        self.gate, self.batches, self.error = threading.Event(), [], None

    def send(self, messages):
        payloads = [json.loads(message.body)["data"] for message in messages]
        self.batches.append([data["n"] for data in payloads])
        if messages[0].queue == "default":
            assert self.gate.wait(30)
        if self.error:
            raise self.error
        if bad := [at for at, data in enumerate(payloads) if data.get("bad")]:
            raise PublishError("refused", bad)
        super().send(messages)


@pytest.fixture
def app():
    with BabelQueue(transport=Gated()) as app:
        yield app
        app.transport.gate.set()


async def behind_a_slow_send(app, payloads):
    """The tasks that publish `payloads`, all waiting behind the send of one more."""
    tasks = [asyncio.create_task(app.apublish("urn:x", {"n": -1}))]
    await asyncio.to_thread(wait_until, lambda: app.transport.batches)
    tasks += [asyncio.create_task(app.apublish("urn:x", data)) for data in payloads]
    await asyncio.sleep(0)
    return tasks


def outcomes(app, payloads):
    async def main():
        tasks = await behind_a_slow_send(app, payloads)
        app.transport.gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(main())[1:]


def test_publishes_that_wait_share_one_send_in_their_order(app):
    ids = outcomes(app, [{"n": n} for n in range(100)])
    assert app.transport.batches == [[-1], list(range(100))]
    assert len(set(ids)) == 100
    assert app.stats().ready == 101


def test_each_caller_hears_only_of_its_own_message(app):
    announced = []
    app.on("published")(lambda event: announced.append(event.id))
    first, refused, last = outcomes(app, [{"n": 0}, {"n": 1, "bad": True}, {"n": 2}])
    assert isinstance(refused, PublishError)
    assert refused.unconfirmed == [0]
    assert {first, last} < set(announced)
    assert len(announced) == 3


@pytest.mark.parametrize("error", [TransportError("down"), PublishError("no word of which")])
def test_a_failure_of_the_whole_send_reaches_every_caller_and_the_next_send_works(app, error):
    app.transport.error = error
    assert outcomes(app, [{"n": 0}, {"n": 1}]) == [error, error]
    app.transport.error = None
    assert asyncio.run(app.apublish("urn:x", {"n": 2}))


def test_a_publish_that_is_cancelled_while_it_waits_is_not_sent(app):
    async def main():
        slow, cancelled, kept = await behind_a_slow_send(app, [{"n": 0}, {"n": 1}])
        slow.cancel()
        cancelled.cancel()
        app.transport.gate.set()
        await kept

    asyncio.run(main())
    assert app.transport.batches == [[-1], [1]]


def test_a_stuck_queue_holds_up_no_other_nor_the_loops_threads(app):
    async def main():
        tasks = await behind_a_slow_send(app, [{"n": n} for n in range(100)])
        await asyncio.to_thread(int)
        await app.apublish("urn:x", {"n": 100}, queue="other")
        assert not any(task.done() for task in tasks)

    asyncio.run(main())


def test_hooks_see_the_context_of_their_own_caller(app):
    request, seen = contextvars.ContextVar("request"), []
    app.on("published")(lambda event: seen.append(request.get()))
    app.transport.gate.set()

    async def publish(n):
        request.set(n)
        await app.apublish("urn:x", {"n": n})

    async def main():
        await asyncio.gather(*map(publish, range(50)))

    asyncio.run(main())
    assert sorted(seen) == list(range(50))


def test_a_hook_may_wait_for_another_publish_to_its_queue(app):
    app.transport.gate.set()

    @app.on("published")
    def follow_up(event):
        if event.urn == "urn:x":
            asyncio.run(asyncio.wait_for(app.apublish("urn:next", {"n": 1}), 20))

    asyncio.run(app.apublish("urn:x", {"n": 0}))
    assert app.stats().ready == 2


def test_a_refused_placement_fails_alone_and_order_holds(app):
    async def main():
        await behind_a_slow_send(app, [])
        ids = [None, "a", "a", None, None]
        calls = [app.apublish("urn:x", {"n": n}, id=id) for n, id in enumerate(ids)]
        all_done = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        app.transport.gate.set()
        return await all_done

    assert [type(each) for each in asyncio.run(main())] == [str, str, DuplicateIdError, str, str]
    assert app.transport.batches == [[-1], [0], [1], [2], [3, 4]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own(tmp_path):
    with BabelQueue(f"sqlite:///{tmp_path}/queue.db") as app:
        asyncio.run(app.apublish("urn:x", {}))
        if not (child := os.fork()):
            try:
                asyncio.run(asyncio.wait_for(app.apublish("urn:x", {}), 20))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert app.stats().ready == 2


def test_a_short_timeout_does_not_wait_behind_a_long_one():
    async def main():
        patient = asyncio.create_task(app.apublish("urn:x", {}, timeout=600))
        hasty = [app.apublish("urn:x", {}, timeout=0.5) for _ in range(100)]
        hasty += [app.apublish_many("urn:x", [{}], timeout=0.5) for _ in range(20)]
        # One after another, they would need a minute.
        errors = await asyncio.wait_for(asyncio.gather(*hasty, return_exceptions=True), 20)
        assert {type(error) for error in errors} == {QueueFull}
        assert not patient.done()
        app.transport.ack(app.transport.pop("default"))
        await patient

    with BabelQueue("memory://", max_pending=1) as app:
        app.publish("urn:x", {})
        asyncio.run(main())
        assert app.stats().ready == 1


def test_a_publish_that_is_cancelled_while_it_waits_for_room_is_not_sent():
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.apublish("urn:x", {}, timeout=600), 0.05)
        with pytest.raises(QueueFull):
            await app.apublish("urn:x", {}, timeout=0.3)
        app.transport.ack(app.transport.pop("default"))
        await app.apublish("urn:x", {}, timeout=0)

    with BabelQueue("memory://", max_pending=1) as app:
        app.publish("urn:x", {})
        asyncio.run(main())


def test_calls_that_waited_out_a_locked_file_together_fail_together(app):
    app.transport.error = BusyError("locked")
    calls = [app.apublish("urn:x", {"n": n}, priority=1) for n in range(20)]

    async def main():
        slow = await behind_a_slow_send(app, [])
        all_done = asyncio.gather(*slow, *calls, return_exceptions=True)
        await asyncio.sleep(0)
        app.transport.gate.set()
        return await all_done

    assert asyncio.run(main()) == [app.transport.error] * 21
    assert app.transport.batches == [[-1], [0]]


AFTER_MAIN = """
import asyncio, threading
from babelqueue import BabelQueue
from babelqueue.retries import RetryStore, durable_retry

app = BabelQueue("memory://")
app.on("published")(lambda event: None)

async def payloads():
    yield {}

@durable_retry(key="k", store=RetryStore("memory://"), max_attempts=1)
async def publish():
    await app.apublish("urn:x", {})
    await app.apublish_many("urn:x", [{}])
    await app.apublish_many("urn:x", payloads())
    async with app.transaction():
        await app.apublish("urn:x", {})

def later():
    threading.main_thread().join()
    asyncio.run(publish())
    print(app.stats().ready)

threading.Thread(target=later).start()
"""


def test_async_publishes_work_after_the_main_thread_has_returned():
    run = subprocess.run([sys.executable, "-c", AFTER_MAIN], capture_output=True, text=True)
    assert (run.stderr, run.stdout) == ("", "4\n")
