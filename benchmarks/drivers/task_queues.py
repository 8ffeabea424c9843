"""Task queues, each acknowledging after the handler and storing no results."""

import os
from collections.abc import Iterable

from benchmarks.drivers.base import Countdown, Data, Driver, Handler, publish_concurrently

PREFETCH = 128
"""For short tasks, the peers' manuals advise reserving many at once."""
CONNECTIONS = 1_000
"""With the peers' default pools, 200 handlers run out of connections and fail to acknowledge."""


class Celery(Driver):
    pool = "solo"

    def connect(self) -> None:
        import celery

        self.app = celery.Celery(broker=self.url)
        self.app.conf.update(
            broker_transport_options={"max_connections": CONNECTIONS},
            task_acks_late=True,
            task_ignore_result=True,
            task_default_queue=self.queue,
        )

        @self.app.task(name="order")
        def order(data: Data) -> None:
            self.countdown.handle(data)

        self.task = order
        self.task.apply_async([{}], queue="warm-up")

    def publish_each(self, payloads: Iterable[Data]) -> None:
        with self.app.producer_or_acquire() as producer:
            for data in payloads:
                self.task.apply_async([data], producer=producer)

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.countdown = Countdown(count, handler)
        worker = self.app.Worker(
            pool_cls=self.pool,
            concurrency=concurrency,
            prefetch_multiplier=max(4, PREFETCH // concurrency),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
            redirect_stdouts=False,
            quiet=True,
        )
        self.countdown.run(worker.start)


class GeventCelery(Celery):
    """The pool that its manual advises for handlers that wait."""

    pool = "gevent"

    def connect(self) -> None:
        from gevent import monkey

        monkey.patch_all()
        super().connect()


class Dramatiq(Driver):
    def connect(self) -> None:
        os.environ["dramatiq_queue_prefetch"] = str(8 * PREFETCH)  # noqa: SIM112
        import dramatiq
        from dramatiq.brokers.rabbitmq import RabbitmqBroker
        from dramatiq.brokers.redis import RedisBroker

        if self.url.startswith("amqp:"):
            self.broker = RabbitmqBroker(url=f"{self.url}%2F", confirm_delivery=True)
            self.broker.declare_queue(self.queue, ensure=True)
        else:
            self.broker = RedisBroker(url=f"{self.url}?max_connections={CONNECTIONS}")

        @dramatiq.actor(broker=self.broker, queue_name=self.queue)
        def order(data: Data) -> None:
            self.countdown.handle(data)

        self.actor = order

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.actor.send(data)

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        from dramatiq import Worker

        self.countdown = Countdown(count, handler)
        self.countdown.run(Worker(self.broker, worker_threads=concurrency).start)


class Taskiq(Driver):
    """On Redis streams, its one Redis broker that acknowledges, with uvloop and orjson."""

    is_async = True

    def connect(self) -> None:
        import uvloop
        from taskiq.serializers import ORJSONSerializer
        from taskiq_redis import RedisStreamBroker

        self.loop = uvloop.new_event_loop()
        self.broker = RedisStreamBroker(self.url, self.queue, max_connection_pool_size=CONNECTIONS)
        self.broker.with_serializer(ORJSONSerializer())

        @self.broker.task("order")
        async def order(data: Data) -> None:
            await self.handler(data, None)
            self.left -= 1
            if not self.left:
                self.done.set_result(None)

        self.task = order
        self.loop.run_until_complete(self.broker.startup())

    def publish_each(self, payloads: Iterable[Data]) -> None:
        self.publish_from_tasks([payloads])

    def publish_from_tasks(self, shares: list[Iterable[Data]]) -> None:
        self.loop.run_until_complete(publish_concurrently(self.task.kiq, shares))

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        from taskiq.api import run_receiver_task

        self.handler, self.left, self.done = handler, count, self.loop.create_future()
        # Never fewer than its default of 100, since a task holds its place while it acknowledges.
        receiver = run_receiver_task(
            self.broker,
            validate_params=False,
            max_async_tasks=max(concurrency, 100),
            max_prefetch=PREFETCH,
        )
        self.worker = self.loop.create_task(receiver)
        self.loop.run_until_complete(self.done)
