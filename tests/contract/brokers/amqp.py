from contextlib import contextmanager

import pika

from tests.contract.brokers.base import Broker
from tests.servers.rabbitmq import RabbitMqServer
from tests.support import wait_until

QUORUM = {"x-queue-type": "quorum"}


class RabbitMq(Broker):
    server = "rabbitmq"
    counts_exactly = False  # Prefetched messages are neither ready nor counted as in flight.

    def options(self, lease):
        # A lease lasts as long as its connection.
        return {"heartbeat": lease, "socket_timeout": 6}

    @contextmanager
    def channel(self):
        """Another client's channel."""
        with pika.Connection(pika.URLParameters(self.address)) as connection:
            yield connection.channel()

    def delete_queue(self, queue):
        with self.channel() as channel:
            channel.queue_delete(queue)

    def replace_queue(self, queue, arguments):
        with self.channel() as channel:
            channel.queue_delete(queue)
            channel.queue_declare(queue, durable=True, arguments=arguments)

    @contextmanager
    def refusing_writes(self, queue):
        # Purged and not deleted afterwards: a queue confirms what it is deleted with.
        self.replace_queue(queue, {"x-max-length": 1, "x-overflow": "reject-publish"})
        with self.channel() as channel:
            channel.basic_publish("", queue, b"this fills it")
            wait_until(lambda: channel.queue_declare(queue, passive=True).method.message_count)
            yield
            channel.queue_purge(queue)

    @classmethod
    def private_server(cls, directory):
        return RabbitMqServer(directory)


BROKERS = {"rabbitmq": RabbitMq}
