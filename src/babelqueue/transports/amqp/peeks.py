"""Which messages of a classic queue are marked as redelivered only because a scan read them.

Their digests are the body of one message, in a queue that is named after theirs. Whoever holds
that message may replace it. If it cannot be read or written, the marks count as lease expiries.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pika import BasicProperties

from babelqueue.core.messages import Delivery
from babelqueue.transports.amqp.connections import Channel, Connection
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.mapping import PERSISTENT, AmqpMessage
from babelqueue.transports.amqp.publisher import Publisher
from babelqueue.transports.amqp.topology import Topology

MAX_PEEKED = 100_000
_DIGEST_BYTES = 8
_HELD_SECONDS = 3.0
"""How long to wait while another process holds the record."""


def digest_of(delivery: Delivery) -> bytes:
    return hashlib.blake2b(delivery.body, digest_size=_DIGEST_BYTES).digest()


class Peeks:
    def __init__(self, connection: Connection, publisher: Publisher, queue: str) -> None:
        self._connection = connection
        self._topology = Topology(connection)
        self._publisher = publisher
        self._name = f"babelqueue.peeked.{hashlib.sha256(queue.encode()).hexdigest()[:32]}"

    def add(self, digests: Sequence[bytes]) -> None:
        with suppress(BrokerError):
            is_new = self._topology.ready_count(self._name) is None
            self._topology.declare_internal_queue(self._name)
            with self._record(wait=0 if is_new else _HELD_SECONDS) as peeked:
                peeked.update(digests)

    def claim(self, marked: Sequence[Delivery]) -> set[Delivery]:
        """Those that only a scan marked as redelivered. They are taken off the record."""
        found: set[Delivery] = set()
        with suppress(BrokerError):
            if self._topology.ready_count(self._name) is not None:
                with self._record(wait=_HELD_SECONDS) as peeked:
                    for delivery in marked:
                        if peeked[digest := digest_of(delivery)]:
                            peeked[digest] -= 1
                            found.add(delivery)
                return found
        return set()

    @contextmanager
    def _record(self, wait: float) -> Iterator[Counter[bytes]]:
        """Holds the record, and writes it back if it was changed."""
        deadline = time.monotonic() + wait
        with Channel(self._connection) as channel:
            # Scans that create the record at the same moment each leave one.
            while not (parts := list(iter(lambda: channel.get(self._name), None))):
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.005)
            before = b"".join(body for _, _, body in parts)
            starts = range(0, len(before), _DIGEST_BYTES)
            peeked = Counter(before[at : at + _DIGEST_BYTES] for at in starts)
            yield peeked
            after = b"".join(peeked.elements())[-MAX_PEEKED * _DIGEST_BYTES :]
            if not parts and not after:
                self._topology.delete_queue(self._name)  # so that nobody waits for it again
            elif after != before:
                record = AmqpMessage(self._name, after, BasicProperties(delivery_mode=PERSISTENT))
                for problem in self._publisher.attempt({0: record}).values():
                    raise problem
                channel.tell(lambda: channel.raw.basic_ack(0, multiple=True))
