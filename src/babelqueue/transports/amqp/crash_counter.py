"""Keeps a message's crash count as that many empty messages, in a queue named after it."""

import hashlib
from collections.abc import Callable

from pika import BasicProperties

from babelqueue.core.messages import Delivery
from babelqueue.transports.amqp.mapping import PERSISTENT, AmqpMessage
from babelqueue.transports.amqp.publisher import Publisher
from babelqueue.transports.consumer import CrashCounter


class AmqpCrashCounter(CrashCounter):
    def __init__(self, publisher: Publisher, queue: str, check_lease: Callable[[], None]) -> None:
        self._publisher = publisher
        self._queue = queue
        self._check_lease = check_lease

    def read(self, delivery: Delivery) -> int:
        return self._publisher.topology().declare_internal_queue(self._name_for(delivery))

    def write(self, delivery: Delivery, count: int) -> None:
        # A handler that outlasted its lease must not clear the count when it finally returns.
        self._check_lease()
        topology, name = self._publisher.topology(), self._name_for(delivery)
        if not count or self.read(delivery) > count:
            topology.delete_queue(name)
        if count:
            empty = AmqpMessage(name, b"", BasicProperties(delivery_mode=PERSISTENT))
            missing = dict.fromkeys(range(count - self.read(delivery)), empty)
            # One attempt only: a message that arrived twice would count a crash that never was.
            for problem in self._publisher.attempt(missing).values():
                raise problem

    def _name_for(self, delivery: Delivery) -> str:
        digest = hashlib.sha256(self._queue.encode() + b"\0" + delivery.body).hexdigest()
        return f"babelqueue.lapses.{digest[:32]}"
