"""Reserving and settling on one RabbitMQ queue.

The broker marks a message as redelivered, without saying why or how often. So a release does not
requeue: it goes back as a confirmed copy, and the mark means that a holder vanished. A marked
message is replaced by a copy that counts the lapse in a header, until it is a suspect. The mark
falls on whatever was prefetched too, so from then on only the `Tally` counts.
"""

import copy
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pika

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import SUSPECT_LAPSES, Action, Delivery, Failure, Settlement
from babelqueue.exceptions import ConsumerLostError, LeaseLostError, TransportError
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.feed import Feed
from babelqueue.transports.amqp.forwarding import Forwarder
from babelqueue.transports.amqp.links import Link
from babelqueue.transports.amqp.peeks import Peeks
from babelqueue.transports.amqp.projection import Parcel, clear_mark, replica, successor
from babelqueue.transports.amqp.publisher import Problems, Publisher
from babelqueue.transports.amqp.tally import Tally
from babelqueue.transports.amqp.topology import Topology
from babelqueue.transports.consumer import Consumer

IDLE_SECONDS = 0.25
"""After this long without a `reserve`, what waits here goes back for other workers."""
_SOLE_WORKER_SECONDS = 10.0
"""Or after this long, if no other worker is subscribed: going back costs messages their order."""
_FULL_QUEUE_PAUSE = 5.0
_REPUBLISHED_AT_ONCE = 100
"""A fault between writing copies and acknowledging their originals doubles this many."""
_ROUND_TRIP = 0.1
"""Nothing is pushed at once, so a caller who cannot wait is given this long."""


class AmqpConsumer(Consumer):
    def __init__(self, parameters: pika.URLParameters, publisher: Publisher, queue: str) -> None:
        self._publisher = publisher
        self._queue = queue
        self._held: set[Delivery] = set()
        self._refused: set[Delivery] = set()
        """Held only because their copies could not be written. No handler has these."""
        self._waiting: deque[Delivery] = deque()
        """Prefetched or released, and next to be reserved."""
        self._tally: Tally | None = None
        """Of the suspect that is running alone."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._link = Link(parameters, listens=True)
        try:
            self._topology = Topology(self._link)
            self._topology.ensure_queue(queue)
            is_single_active = self._topology.arguments_of(queue).get("x-single-active-consumer")
            self._feed = Feed(self._link, queue, is_single_active=bool(is_single_active))
            self._forwarder = Forwarder(self._link, publisher, queue)
        except BrokerError:
            self._link.close()
            raise
        self._idle_at = time.monotonic() + IDLE_SECONDS
        self._peeks = Peeks(self._link, publisher, queue)
        if not is_single_active:  # There, no other worker may have what waits here.
            threading.Thread(target=self._watch, name="babelqueue-amqp-idle", daemon=True).start()

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        deadline = time.monotonic() + (wait or _ROUND_TRIP)
        with self._using_feed() as feed:
            while True:
                feed.news.clear()
                feed.check()
                self._collect()
                reserved = self._take(limit)
                starved = len(reserved) < limit and not self._waiting
                feed.want(len(self._held), limit, starved=starved)
                left = deadline - time.monotonic()
                if reserved or left <= 0:
                    break
                feed.news.wait(left)
            if reserved and _is_suspect(reserved[0]) and self._held <= self._refused:
                self._begin_run_alone(reserved[0])
            self._held.update(reserved)
            self._idle_at = time.monotonic() + IDLE_SECONDS
        return reserved

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        return [delivery for delivery in held if delivery not in self._held]

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        failures: list[Failure] = []
        acked: list[Delivery] = []
        released: list[Delivery] = []
        copied: list[Settlement] = []
        with self._using_feed() as feed:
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
                    released.append(copy.copy(delivery))  # The old one is stale.
            self._waiting.extendleft(reversed(released))
            if acked:
                feed.ack(acked)
            failures += self._write_copies(copied)
            self._refused &= self._held
            self._end_run_alone(batch)
        return failures

    def close(self) -> None:
        self._closed.set()
        self._forwarder.stop()
        with suppress(ConsumerLostError), self._using_feed():
            self._give_back(keep=0)
        self._link.close()

    @contextmanager
    def _using_feed(self) -> Iterator[Feed]:
        with self._lock:
            try:
                self._feed.check()
                yield self._feed
            except BrokerError as error:
                raise ConsumerLostError(f"stopped consuming {self._queue!r}: {error}") from None

    def _collect(self) -> None:
        arrivals = self._feed.arrivals
        arrived = [arrivals.popleft() for _ in range(len(arrivals))]
        if marked := [delivery for delivery in arrived if delivery.receipt.needs_copy]:
            for delivery in self._peeks.claim(marked):
                clear_mark(delivery)
            marked = [delivery for delivery in marked if delivery.receipt.needs_copy]
            arrived = [delivery for delivery in arrived if not delivery.receipt.needs_copy]
        self._waiting += arrived
        for delivery in self._republish(marked):
            # Its header cannot count, so it could otherwise kill workers for ever.
            delivery.lapses = SUSPECT_LAPSES
            self._waiting.append(delivery)

    def _take(self, limit: int) -> list[Delivery]:
        """A suspect, or else messages that are not."""
        waiting = self._waiting
        if waiting and _is_suspect(waiting[0]):
            waiting[0].lapses = SUSPECT_LAPSES  # A released one still has its tally added.
            return [waiting.popleft()]
        taken: list[Delivery] = []
        size = 0
        while waiting and len(taken) < limit and size < BATCH_BYTES and not _is_suspect(waiting[0]):
            taken.append(waiting.popleft())
            size += len(taken[-1].body)
        return taken

    def _begin_run_alone(self, suspect: Delivery) -> None:
        self._tally = Tally(self._publisher, self._queue, suspect)
        self._tally.begin_run()
        suspect.lapses += self._tally.lapses

    def _end_run_alone(self, settled: Sequence[Settlement]) -> None:
        if not (tally := self._tally):
            return
        if actions := [each.action for each in settled if each.delivery is tally.suspect]:
            self._tally = None
            tally.end_run(will_run_again=Action.RELEASE in actions or tally.suspect in self._held)

    def _give_back(self, keep: int) -> None:
        """Stop the feed, and return all that waits except the first `keep`."""
        self._feed.stop()
        self._collect()
        waiting = list(self._waiting)
        self._waiting = deque(waiting[:keep] + self._republish(waiting[keep:]))

    def _republish(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Returns those that could not be written, as when the queue is full."""
        for start in range(0, len(deliveries), _REPUBLISHED_AT_ONCE):
            end = start + _REPUBLISHED_AT_ONCE
            some = deliveries[start:end]
            if refused := self._replace(some, [replica(each, self._queue) for each in some]):
                return [some[position] for position in refused] + deliveries[end:]
        return []

    def _write_copies(self, batch: list[Settlement]) -> list[Failure]:
        parcels = [
            successor(each.delivery, each.copy)
            if each.copy
            else replica(each.delivery, self._queue, each.delay)
            for each in batch
        ]
        failures = []
        for at, why in self._replace([each.delivery for each in batch], parcels).items():
            self._held.add(batch[at].delivery)
            self._refused.add(batch[at].delivery)
            error = TransportError(f"could not write to {parcels[at].queue!r}: {why}")
            failures.append(Failure(batch[at], error))
        return failures

    def _replace(self, originals: list[Delivery], parcels: list[Parcel]) -> Problems:
        if not originals:
            return {}
        # The broker has taken back the originals of a lost holder, so each copy would be an extra.
        problems = self._publisher.publish(parcels, before_each_attempt=self._feed.ping)
        self._feed.ack([each for at, each in enumerate(originals) if at not in problems])
        return dict(sorted(problems.items()))

    def _is_making_room(self) -> bool:
        """Whether the worker is letting its handlers finish, so as to run a suspect alone."""
        return bool(self._waiting) and _is_suspect(self._waiting[0]) and not self._tally

    def _may_keep_waiting(self) -> bool:
        if time.monotonic() >= self._idle_at + _SOLE_WORKER_SECONDS:
            return False
        is_prefetching = bool(self._waiting or self._feed.arrivals)
        return is_prefetching and self._topology.consumer_count(self._queue) <= 1

    def _watch(self) -> None:
        """A worker whose lanes are all busy makes no calls, so this has a thread of its own."""
        with suppress(ConsumerLostError):
            while not self._closed.wait(IDLE_SECONDS / 2):
                with self._using_feed():
                    if time.monotonic() >= self._idle_at and not self._may_keep_waiting():
                        keep = int(self._is_making_room())
                        self._give_back(keep)
                        is_full = len(self._waiting) > keep
                        self._idle_at = time.monotonic() + _FULL_QUEUE_PAUSE * is_full


def _is_suspect(delivery: Delivery) -> bool:
    return delivery.lapses >= SUSPECT_LAPSES
