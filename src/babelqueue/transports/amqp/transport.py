"""The RabbitMQ transport: its options, publishing, and what operators need."""

from collections.abc import Sequence

from babelqueue.core.features import Traits
from babelqueue.core.messages import Outgoing
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.admin import Admin, Counts, Resource
from babelqueue.transports.amqp import mapping
from babelqueue.transports.amqp.consumer import AmqpConsumer
from babelqueue.transports.amqp.delays import MAX_DELAY
from babelqueue.transports.amqp.errors import working_on
from babelqueue.transports.amqp.hosts import Hosts
from babelqueue.transports.amqp.prefetch import PrefetchShares
from babelqueue.transports.amqp.publisher import Publisher
from babelqueue.transports.amqp.scan import AmqpScan
from babelqueue.transports.amqp.topology import is_quorum
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer

_MAX_NAME_BYTES = 250
"""Of the 255 that RabbitMQ allows, to leave room for suffixes."""


class PikaTransport(Transport):
    """Queues in RabbitMQ 3.10 or newer. The URL's options are pika's."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._hosts = Hosts(url)
        self._publisher = Publisher(self._hosts)
        self._shares = PrefetchShares()
        self.admin = AmqpAdmin(self._hosts, self._publisher)
        self.traits = Traits(
            name="RabbitMQ", system="rabbitmq", renew_every=None, max_delay=MAX_DELAY
        )

    def check(self, message: Outgoing) -> None:
        super().check(message)
        _check_name(message.queue)
        if message.headers:
            mapping.check_headers(message.headers)

    def send(self, messages: Sequence[Outgoing]) -> None:
        self._publisher.send([mapping.message_of(each) for each in messages])

    def open(self, queue: str) -> Consumer:
        with working_on("consume", queue):
            _check_name(queue)
            return AmqpConsumer(self._hosts, self._publisher, self._shares, queue)

    def disconnect(self) -> None:
        self._publisher.close()


class AmqpAdmin(Admin):
    def __init__(self, hosts: Hosts, publisher: Publisher) -> None:
        self._hosts = hosts
        self._publisher = publisher

    def count(self, queue: str) -> Counts:
        with working_on("count", queue):
            return Counts(self._publisher.topology().ready_count(queue) or 0, None, None)

    def scan(self, queue: str, wait: float = 1.0) -> AmqpScan:
        with working_on("scan", queue):
            return AmqpScan(self._hosts, self._publisher, queue)

    def purge(self, queue: str) -> int:
        with self.scan(queue) as scan:
            return scan.purge()

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        resources = []
        for name in (queue, dead_letter_queue):
            with working_on("set up", name):
                topology = self._publisher.topology()
                resources.append(Resource("queue", name, topology.ready_count(name) is not None))
                if dry_run or resources[-1].existed:
                    continue
                if name != queue and is_quorum(topology.arguments_of(queue)):
                    topology.declare_quorum_queue(name)
                    topology.wait_until_saved()
                else:
                    topology.declare_queue(name)
        return resources


def _check_name(queue: str) -> None:
    if len(queue.encode()) > _MAX_NAME_BYTES:
        raise ConfigurationError(
            f"a queue's name has at most {_MAX_NAME_BYTES} bytes on RabbitMQ; shorten {queue!r}"
        )
