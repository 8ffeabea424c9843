"""Reserving and settling on one RabbitMQ queue.

The broker marks a message as redelivered, without saying why or how often. So a release publishes
a copy instead of requeueing, and the mark is left to mean a lease expiry. A marked message is
replaced by a copy that counts the expiry in a header, which also restarts a quorum queue's count
towards its delivery limit.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from babelqueue.core.batching import take_batch
from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import ConsumerLostError, LeaseLostError, TransportError
from babelqueue.transports.amqp.crash_counter import AmqpCrashCounter
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.forwarding import Forwarder
from babelqueue.transports.amqp.hosts import Hosts
from babelqueue.transports.amqp.mapping import AmqpMessage, clear_mark, copy_of, updated_copy
from babelqueue.transports.amqp.peeks import Peeks
from babelqueue.transports.amqp.prefetch import PrefetchShares
from babelqueue.transports.amqp.publisher import Problems, Publisher
from babelqueue.transports.amqp.subscription import Subscription
from babelqueue.transports.amqp.topology import Topology, is_quorum
from babelqueue.transports.consumer import Consumer

IDLE_SECONDS = 0.25
"""After this long without a `reserve`, what waits here goes back for other workers."""
_SOLE_WORKER_SECONDS = 10.0
"""Replaces `IDLE_SECONDS` if no other worker is subscribed, since going back loses the order."""
_FULL_QUEUE_PAUSE = 5.0
_REPUBLISHED_AT_ONCE = 100
"""A fault between writing copies and acknowledging their originals doubles this many."""
_ROUND_TRIP = 0.1
"""How long `reserve` waits when asked not to, since the broker needs time to push a message."""
_UNCOUNTED_LAPSES = 1_000
"""The upper bound for a redelivered message whose header cannot be raised, as in a full queue."""


class AmqpConsumer(Consumer):
    def __init__(
        self,
        hosts: Hosts,
        publisher: Publisher,
        shares: PrefetchShares,
        queue: str,
    ) -> None:
        self._shares = shares
        self._publisher = publisher
        self._queue = queue
        self._held: set[Delivery] = set()
        self._waiting: deque[Delivery] = deque()
        """Prefetched or released, and next to be reserved."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connection = hosts.connect(listens=True)
        try:
            self._topology = Topology(self._connection)
            self._topology.ensure_queue(queue)
            arguments = self._topology.arguments_of(queue)
            self._is_quorum = is_quorum(arguments)
            self._subscription = Subscription(self._connection, queue, arguments)
            self._forwarder = Forwarder(self._connection, publisher, queue)
        except BrokerError:
            self._connection.close()
            raise
        self.crash_counter = AmqpCrashCounter(publisher, queue, self._subscription.ping)
        self._idle_at = time.monotonic() + IDLE_SECONDS
        self._peeks = Peeks(self._connection, publisher, queue)
        if not self._subscription.is_single_active:  # Otherwise no other worker could take over.
            threading.Thread(
                target=self._give_back_when_idle, name="babelqueue-amqp-idle", daemon=True
            ).start()

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        deadline = time.monotonic() + (wait or _ROUND_TRIP)
        with self._using_subscription() as subscription:
            while True:
                subscription.changed.clear()
                subscription.check()
                self._collect()
                reserved = self._take(limit)
                starved = len(reserved) < limit and not self._waiting
                others = self._shares.others(self._queue)
                subscription.want(len(self._held), limit, others, starved=starved)
                left = deadline - time.monotonic()
                if reserved or left <= 0:
                    break
                subscription.changed.wait(left)
            if reserved:
                self._held.update(reserved)
                self._shares.note_busy(self._queue, self._held, subscription.claim)
            self._idle_at = time.monotonic() + IDLE_SECONDS
        return reserved

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        return [delivery for delivery in held if delivery not in self._held]

    def is_connected(self) -> bool:
        try:
            self._subscription.ping()
        except BrokerError:
            return False
        return True

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        failures: list[Failure] = []
        acked: list[Delivery] = []
        released: list[Delivery] = []
        copied: list[Settlement] = []
        with self._using_subscription() as subscription:
            for settlement in batch:
                delivery = settlement.delivery
                if delivery not in self._held:
                    failures.append(Failure(settlement, LeaseLostError("it was settled already")))
                    continue
                self._held.remove(delivery)
                if settlement.action is Action.ACK:
                    acked.append(delivery)
                elif settlement.copy or settlement.delay:
                    copied.append(settlement)
                elif settlement.action is Action.RELEASE:
                    released.append(delivery.again())  # The old receipt is now stale.
            self._waiting.extendleft(reversed(released))
            if acked:
                subscription.ack(acked)
            failures += self._write_copies(copied)
        return failures

    def has_backlog(self) -> bool:
        with self._using_subscription() as subscription:
            # On a single-active-consumer queue, what is ready may be another worker's.
            if not subscription.is_single_active and self._topology.ready_count(self._queue):
                return True
            subscription.ping()  # Its answer comes behind the messages that are on their way.
            return bool(subscription.arrivals or self._waiting)

    def close(self) -> None:
        self._closed.set()
        self._shares.forget(self._queue)
        self._forwarder.stop()
        with suppress(ConsumerLostError), self._using_subscription():
            self._give_back()
        self._connection.close()

    @contextmanager
    def _using_subscription(self) -> Iterator[Subscription]:
        with self._lock:
            try:
                self._subscription.check()
                yield self._subscription
            except BrokerError as error:
                raise ConsumerLostError(f"stopped consuming {self._queue!r}: {error}") from None

    def _collect(self) -> None:
        arrivals = self._subscription.arrivals
        arrived = [arrivals.popleft() for _ in range(len(arrivals))]
        if marked := [delivery for delivery in arrived if delivery.receipt.is_redelivered]:
            for delivery in self._peeks.claim(marked):
                clear_mark(delivery)
            marked = [delivery for delivery in marked if delivery.receipt.is_redelivered]
            arrived = [delivery for delivery in arrived if not delivery.receipt.is_redelivered]
        self._waiting += arrived
        for delivery in self._republish(marked):
            delivery.lapses = _UNCOUNTED_LAPSES
            self._waiting.append(delivery)

    def _take(self, limit: int) -> list[Delivery]:
        taken = take_batch(self._waiting, lambda delivery: len(delivery.body), limit)
        for _ in taken:
            self._waiting.popleft()
        return taken

    def _give_back(self) -> None:
        """Unsubscribe, and return to the queue all that waits here."""
        self._subscription.stop()
        self._collect()
        self._waiting = deque(self._republish(list(self._waiting)))

    def _republish(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Returns those that could not be written, as when the queue is full."""
        for start in range(0, len(deliveries), _REPUBLISHED_AT_ONCE):
            end = start + _REPUBLISHED_AT_ONCE
            some = deliveries[start:end]
            if refused := self._replace(some, [copy_of(each, self._queue) for each in some]):
                return [some[position] for position in refused] + deliveries[end:]
        return []

    def _write_copies(self, batch: list[Settlement]) -> list[Failure]:
        messages = [
            updated_copy(each.delivery, each.copy)
            if each.copy
            else copy_of(each.delivery, self._queue, each.delay)
            for each in batch
        ]
        for message in messages:
            message.needs_quorum = self._is_quorum and message.queue != self._queue
        failures = []
        for at, why in self._replace([each.delivery for each in batch], messages).items():
            self._held.add(batch[at].delivery)
            error = TransportError(f"could not write to {messages[at].queue!r}: {why}")
            failures.append(Failure(batch[at], error))
        return failures

    def _replace(self, originals: list[Delivery], messages: list[AmqpMessage]) -> Problems:
        if not originals:
            return {}
        # Once the channel is lost the broker requeues the originals, so copies would be duplicates.
        problems = self._publisher.publish(messages, before_each_attempt=self._subscription.ping)
        self._subscription.ack([each for at, each in enumerate(originals) if at not in problems])
        return dict(sorted(problems.items()))

    def _may_keep_waiting(self) -> bool:
        if time.monotonic() >= self._idle_at + _SOLE_WORKER_SECONDS:
            return False
        is_prefetching = bool(self._waiting or self._subscription.arrivals)
        ours = 1 + len(self._subscription.revived)
        return is_prefetching and self._topology.consumer_count(self._queue) <= ours

    def _give_back_when_idle(self) -> None:
        """Give back the prefetch of a worker that is too busy to call `reserve`."""
        with suppress(ConsumerLostError):
            while not self._closed.wait(IDLE_SECONDS / 2):
                with self._using_subscription():
                    if time.monotonic() >= self._idle_at and not self._may_keep_waiting():
                        self._give_back()
                        self._idle_at = time.monotonic() + _FULL_QUEUE_PAUSE * bool(self._waiting)
