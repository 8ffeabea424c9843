"""`apublish` calls that come one at a time, which the event loop writes by itself."""

import asyncio
import json
import threading

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import PublishError
from babelqueue.redis_transport import RedisTransport
from tests.servers.proxy import Proxy
from tests.support import wait_until


class Watched(RedisTransport):
    """Notes the numbers that the event loop wrote, and the batches that threads sent."""

    def __init__(self, url, **options):
        super().__init__(url, **options)
        self.on_loop, self.batches = [], []

    def start_send(self, message):
        if started := super().start_send(message):
            self.on_loop.append(number(message.body))
        return started

    def send(self, messages):
        self.batches.append([number(each.body) for each in messages])
        super().send(messages)


def number(body):
    return json.loads(body)["data"]["n"]


def publish(app, n, **data):
    return app.apublish("urn:x", {"n": n, **data})


async def warm_up(app):
    """Returns once no thread is sending, and the event loop would write the next message."""
    while not app.transport.on_loop:
        await publish(app, None)
        await asyncio.to_thread(wait_until, lambda: not app.publisher._batcher._waiting)
    app.transport.on_loop.clear()
    app.transport.batches.clear()


async def start(app, n):
    """A task whose message the loop has written."""
    task = asyncio.create_task(publish(app, n))
    await asyncio.sleep(0)
    assert app.transport.on_loop[-1:] == [n]
    return task


@pytest.fixture
def app(private, laravel):
    transport = Watched(f"{private.url}?socket_timeout=60", laravel_compat=laravel)
    with BabelQueue(transport=transport) as app:
        yield app


@pytest.fixture
def stored(private, laravel):
    def numbers():
        bodies = private.client.lrange("queues:default" if laravel else "default", 0, -1)
        return [n for n in map(number, bodies) if n is not None]

    return numbers


def hold_writes(server):
    server.client.execute_command("CLIENT PAUSE 60000 WRITE")
    return lambda: server.client.execute_command("CLIENT UNPAUSE")


def test_each_is_stored_once_and_in_order(app, stored):
    async def main():
        await warm_up(app)
        for n in range(50):
            await publish(app, n)

    asyncio.run(main())
    assert app.transport.on_loop
    assert stored() == list(range(50))


def test_the_loop_runs_while_redis_waits_and_later_calls_share_a_send(app, stored, private):
    async def main():
        await warm_up(app)
        release = hold_writes(private)
        tasks = [await start(app, 0)]
        await asyncio.sleep(0.01)
        tasks += [asyncio.create_task(publish(app, n)) for n in range(1, 20)]
        await asyncio.sleep(0.01)
        assert not any(task.done() for task in tasks)
        release()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert app.transport.batches == [list(range(1, 20))]
    assert stored() == list(range(20))


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_a_cancelled_call_is_stored_once_and_its_reply_confirms_no_other(
    app, stored, private, turns
):
    async def main():
        await warm_up(app)
        release = hold_writes(private)
        task = await start(app, 0)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        release()
        await publish(app, 1)
        assert stored() == [0, 1]

    asyncio.run(main())


def test_a_stalled_loop_holds_up_no_other(app, stored):
    async def main():
        await warm_up(app)
        task = await start(app, 0)
        other = threading.Thread(target=asyncio.run, args=[publish(app, 1)], daemon=True)
        other.start()
        other.join(30)
        assert stored() == [0, 1]
        await task

    asyncio.run(main())


def test_a_refusal_is_raised_and_the_next_call_works(app, stored, private):
    async def main():
        await warm_up(app)
        private.client.config_set("maxmemory", 1)
        with pytest.raises(PublishError, match="maxmemory") as refusal:
            await (await start(app, 0))
        assert refusal.value.unconfirmed == [0]
        private.client.config_set("maxmemory", 0)
        await publish(app, 1)

    asyncio.run(main())
    assert stored() == [1]


def test_a_script_that_redis_has_forgotten_is_sent_again(app, stored, private):
    async def main():
        await warm_up(app)
        private.client.script_flush()
        await (await start(app, 0))

    asyncio.run(main())
    assert stored() == [0]


def test_a_thread_sends_whatever_could_block_the_loop(app, stored, private):
    async def main():
        await warm_up(app)
        await publish(app, 0, text="x" * 5_000)
        assert not app.transport.on_loop
        await warm_up(app)
        app.transport.disconnect()
        await publish(app, 1)
        assert not app.transport.on_loop
        await warm_up(app)
        app.on("published")(lambda event: threads.append(threading.current_thread()))
        await publish(app, 2)

    threads = []
    asyncio.run(main())
    assert stored() == [0, 1, 2]
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


@pytest.mark.parametrize("is_cut", [False, True], ids=["silent", "cut"])
def test_a_lost_reply_fails_the_call_and_nothing_is_sent_twice(private, is_cut):
    async def main():
        await warm_up(app)
        proxy.silence()
        connection = app.transport._pool._idle[-1]
        task = await start(app, 0)
        if is_cut:
            proxy.cut()
        else:  # Only now, so that a slow machine cannot time out the calls before it.
            connection._connection._sock.settimeout(0.05)
        with pytest.raises(PublishError, match="could not publish"):
            await task

    with (
        Proxy(private.url) as proxy,
        BabelQueue(transport=Watched(f"{proxy.url}?socket_timeout=60")) as app,
    ):
        asyncio.run(main())
        assert not app.transport.batches
