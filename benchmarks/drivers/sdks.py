"""This SDK, and the published one of the same name."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from benchmarks.drivers.base import URN, Countdown, Data, Driver, Handler, publish_concurrently

WARM_UP = "warm-up"


class Sdk(Driver):
    """What this SDK and the published one have in common."""

    def connect(self) -> None:
        self.app = self.make_app()
        self.app.publish(URN, {}, queue=WARM_UP)

    def make_app(self, **options: Any) -> Any:
        from babelqueue import BabelQueue

        transport = self.make_transport()
        return BabelQueue(self.url, transport=transport, queue=self.queue, **options)

    def make_transport(self) -> Any:
        """Returning None lets the app choose a transport by its URL."""
        if not self.url.startswith("kafka:"):
            return None
        from babelqueue.kafka_transport import KafkaTransport

        # A new group, so that it does not wait for the members of an earlier measurement.
        return KafkaTransport(self.url, group_id=self.queue)

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.app.publish(URN, data)

    def dead_letter_queue(self) -> str:
        return self.queue + ("-dlq" if self.url.startswith("sqs:") else ".dlq")


class Ours(Sdk):
    def publish_many(self, payloads: Iterable[Data]) -> None:
        self.app.publish_many(URN, payloads)

    def publish_at_priority(self, payloads: Iterable[Data], priority: int) -> None:
        self.app.publish_many(URN, payloads, priority=priority)

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.app.register(URN, handler, replace=True)
        self.app.consume(max_messages=count, concurrency=concurrency)

    def publish_raw(self, queue: str, bodies: Iterable[str]) -> None:
        from babelqueue.core.messages import Outgoing
        from babelqueue.envelope.summary import summarize

        encoded = map(str.encode, bodies)
        self.app.transport.send([Outgoing(queue, body, summarize(body)) for body in encoded])

    def depth(self, queue: str) -> int:
        return self.app.transport.admin.count(queue).ready


class OursAsync(Ours):
    is_async = True

    def publish_each(self, payloads: Iterable[Data]) -> None:
        self.publish_from_tasks([payloads])

    def publish_from_tasks(self, shares: list[Iterable[Data]]) -> None:
        import asyncio

        asyncio.run(publish_concurrently(partial(self.app.apublish, URN), shares))

    def publish_many(self, payloads: Iterable[Data]) -> None:
        import asyncio

        asyncio.run(self.app.apublish_many(URN, payloads))


class Released(Ours):
    """Our release 0.1.0."""

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.app.register(URN, handler)
        self.app.consume(max_messages=count, concurrency=concurrency)

    def publish_raw(self, queue: str, bodies: Iterable[str]) -> None:
        for body in bodies:
            self.app.transport.publish(queue, body)


class ReleasedAsync(Released, OursAsync):
    pass


class PublishedSdk(Sdk):
    def make_transport(self) -> Any:
        from babelqueue.redis_transport import RedisTransport

        # The published SDK would pass this URL option to redis-py, which refuses it.
        server, laravel, _ = self.url.partition("?laravel=1")
        return RedisTransport(server, laravel_compat=True) if laravel else super().make_transport()

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        self.app.register(URN, handler)
        self.app.consume(max_messages=count)

    def publish_raw(self, queue: str, bodies: Iterable[str]) -> None:
        for body in bodies:
            self.app.transport.publish(queue, body)

    def depth(self, queue: str) -> int:
        from redis import Redis

        return Redis.from_url(self.url).llen(queue)


class IdlePublishedSdk(PublishedSdk):
    """Waits in a second app: a RabbitMQ connection of the published SDK serves one thread."""

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        countdown, worker = Countdown(count, handler), self.make_app()
        worker.register(URN, countdown.handle)
        countdown.run(worker.run)
