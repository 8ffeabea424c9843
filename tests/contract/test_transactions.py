"""`app.transaction`, wherever a transport has the features for it."""

import asyncio
import contextlib
import math
import threading
from functools import partial

import pytest

from babelqueue.core.features import Feature
from babelqueue.exceptions import (
    BabelQueueError,
    ConfigurationError,
    DuplicateIdError,
    InvalidPayloadError,
    LeaseLostError,
)
from babelqueue.testing.contract.rig import needs

transactions = partial(needs, Feature.ATOMIC_BATCHES, Feature.STORAGE)


@pytest.fixture
def app(stage):
    return stage.publisher


@pytest.fixture
def other(stage):
    """A second queue."""
    return stage.dead.queue


def ids_in(app, queue=None):
    return [message.id for message in app.storage.messages(queue or app.queue)]


@transactions()
def test_publishes_to_several_queues_appear_together(app, other):
    with app.transaction():
        first, second = app.publish("urn:x", {}), app.publish_many("urn:x", [{}], queue=other)
        assert ids_in(app) == ids_in(app, other) == []
    assert (ids_in(app), ids_in(app, other)) == ([first], second)


@transactions(Feature.DEDUPE)
def test_raising_leaves_nothing_and_an_inner_block_undoes_only_its_own(app):
    with app.transaction():
        kept = [app.publish("urn:x", {})]
        with pytest.raises(KeyError), app.transaction():
            app.publish("urn:x", {}, dedupe_key="k")
            raise KeyError
        with app.transaction():
            kept.append(app.publish("urn:x", {}, dedupe_key="k"))
        assert app.publish("urn:x", {}, dedupe_key="k") == kept[-1]
    with pytest.raises(KeyError), app.transaction():
        with app.transaction():
            app.publish("urn:x", {})
        raise KeyError
    assert ids_in(app) == kept


@transactions(Feature.OWN_IDS)
def test_a_conflict_undoes_the_whole_transaction_or_fan_out(stage, queue):
    app = stage.app(subscribers={f"{queue}-t": ["billing", "email"]})
    app.publish("urn:x", {}, id="a", queue=f"{queue}-t.email")
    with pytest.raises(DuplicateIdError), app.transaction():
        app.publish("urn:x", {})
        app.publish("urn:x", {}, id="a", queue=f"{queue}-t.email")
    with pytest.raises(DuplicateIdError):
        app.publish("urn:x", {}, id="a", queue=f"{queue}-t")
    assert [name for name in app.storage.queues() if queue in name] == [f"{queue}-t.email"]


@transactions(Feature.OWN_IDS)
def test_overlapping_transactions_are_separate(app):
    async def publish(name, both_are_open):
        async with app.transaction():
            await app.apublish("urn:x", {}, id=name)
            await both_are_open.wait()
            if name == "undone":
                raise KeyError

    async def main():
        barrier = asyncio.Barrier(2)
        await asyncio.gather(
            publish("kept", barrier), publish("undone", barrier), return_exceptions=True
        )

    asyncio.run(main())
    assert ids_in(app) == ["kept"]


@transactions()
def test_a_task_that_outlives_the_block_still_publishes(app):
    async def main():
        async with app.transaction():
            task = asyncio.create_task(app.apublish("urn:x", {}))
        return await task

    assert [asyncio.run(main())] == ids_in(app)


@transactions(Feature.PUBLISH_WITH_ACK, Feature.OWN_IDS)
def test_a_handler_commits_its_publishes_with_its_ack(app, other):
    @app.handler("urn:x")
    def handle(data, meta, envelope):
        with app.transaction(ack=True):
            app.publish("urn:next", {}, queue=other, id=f"attempt {envelope['attempts']}")
            if not envelope["attempts"]:
                raise ConnectionError
        seen.append((ids_in(app), ids_in(app, other)))
        raise RuntimeError("too late to be retried")

    seen = []
    app.publish("urn:x", {})
    assert app.run(burst=True, timeout=0.05) == 2
    assert seen == [([], ["attempt 1"])]


@transactions(Feature.PUBLISH_WITH_ACK)
def test_a_worker_that_lost_its_lease_publishes_nothing(app):
    message_id = app.publish("urn:x", {})
    with app.receive(), pytest.raises(LeaseLostError), app.transaction(ack=True):
        app.publish("urn:next", {})
        app.storage.delete(app.queue, message_id)
    assert ids_in(app) == []


@transactions(Feature.PUBLISH_WITH_ACK)
def test_there_must_be_a_message_to_acknowledge(app):
    with pytest.raises(ConfigurationError, match="ack=True"):
        app.transaction(ack=True)


@transactions(Feature.PUBLISH_WITH_ACK, Feature.DEDUPE)
def test_a_handler_can_reschedule_itself_under_its_own_dedupe_key(app):
    ids = [app.publish("urn:x", {}, dedupe_key="k")]

    @app.handler("urn:x")
    def handle(data, meta):
        assert meta["id"] == ids[-1]
        with app.transaction(ack=True):
            ids.append(app.publish("urn:x", {}, dedupe_key="k"))

    assert app.run(max_messages=3) == 3
    assert ids_in(app) == ids[3:]


@pytest.mark.parametrize("is_nested", [False, True])
@transactions()
def test_publishes_under_way_in_a_block_that_raised_are_refused(app, is_nested):
    async def publish(data):
        async with app.transaction() if is_nested else contextlib.nullcontext():
            await app.apublish("urn:x", data)

    async def main():
        with pytest.raises(InvalidPayloadError):
            async with app.transaction():
                tasks = [asyncio.create_task(publish({})) for _ in range(50)]
                tasks.append(asyncio.create_task(publish({"n": math.nan})))
                late = asyncio.create_task(after(ended := asyncio.Event(), publish))
                await asyncio.gather(*tasks)
        ended.set()
        await asyncio.wait(tasks)
        with pytest.raises(BabelQueueError, match="transaction has failed"):
            await late
        return await app.apublish("urn:x", {})

    assert [asyncio.run(main())] == ids_in(app)


async def after(event, publish):
    await event.wait()
    await publish({})


@transactions(Feature.OWN_IDS)
def test_a_task_that_outlives_a_refused_commit_publishes_nothing(app):
    taken = app.publish("urn:x", {}, id="a")

    async def main():
        ended = asyncio.Event()
        with pytest.raises(DuplicateIdError):
            async with app.transaction():
                await app.apublish("urn:x", {}, id="a")
                late = asyncio.create_task(after(ended, partial(app.apublish, "urn:x")))
        ended.set()
        with pytest.raises(BabelQueueError, match="transaction has failed"):
            await late

    asyncio.run(main())
    assert ids_in(app) == [taken]


@pytest.mark.parametrize("in_transaction", [True, False])
@transactions()
def test_a_cancelled_apublish_many_stops(app, in_transaction):
    reached, resumed, ended = threading.Event(), threading.Event(), threading.Event()

    def payloads():
        try:
            yield {}
            reached.set()
            assert resumed.wait(30)
            yield from [{}] * 3_000
        finally:
            ended.set()

    async def publish():
        async with app.transaction() if in_transaction else contextlib.nullcontext():
            await app.apublish_many("urn:x", payloads())

    async def main():
        task = asyncio.create_task(publish())
        await asyncio.to_thread(reached.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        resumed.set()

    asyncio.run(main())
    assert ended.wait(30)
    assert ids_in(app) == []
