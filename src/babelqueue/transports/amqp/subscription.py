"""The channel on which the broker pushes one queue's messages, as many as are wanted."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from babelqueue.core.messages import Delivery
from babelqueue.transports.amqp.connections import Channel, Connection, Reply
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.mapping import delivery_of
from babelqueue.transports.amqp.prefetch import PREFETCH_BYTES, OtherQueues
from babelqueue.transports.amqp.topology import is_quorum

_SHRINK_AFTER = 0.25
"""Seconds of low demand. A worker with several queues alternates large and small requests."""
_TRANSIT_SECONDS = 0.05
"""Long enough for messages that are on their way to arrive."""
_EMPTY_WITHIN = 0.25
"""How long a change to a quorum queue's prefetch waits for the subscription to hold nothing."""


class Subscription(Channel):
    """A prefetch count is fixed for a subscription, so changing it means subscribing again.

    A single-active-consumer queue would turn to another worker at that moment, while handlers still
    run here. So there the first subscription is kept until `stop`.

    If our node of a cluster dies, a quorum queue does not redeliver what a cancelled subscription
    holds. So there a change waits briefly until it holds nothing. Failing that, it is revived with
    a prefetch count of 1, which leaves no room for another message.
    """

    def __init__(self, connection: Connection, queue: str, arguments: dict[str, Any]) -> None:
        self.is_single_active = bool(arguments.get("x-single-active-consumer"))
        self.revived: set[str] = set()
        """The tags of earlier subscriptions that still hold messages, and receive no more."""
        self._must_revive = is_quorum(arguments) and not self.is_single_active
        self.arrivals: deque[Delivery] = deque()
        self.changed = threading.Event()
        """Set when a message arrives or the channel fails."""
        self._queue = queue
        self._wanted = self._prefetch = 0
        """The prefetch count to change to, and that of the current subscription."""
        self._is_running = False
        self._shrink_at = math.inf
        self._typical_bytes = 1.0
        self._consumer_tag: str | None = None
        self._unacked: dict[int, str] = {}
        """Each delivery's tag, and the subscription that brought it."""
        self._outstanding = 0
        """How many of those the current subscription brought."""
        self._spare_bytes = 0.0
        """How much more may arrive before the excess is requeued."""
        self._timer: object = None
        self._change_by = 0.0
        self._on_stopped: Reply | None = None
        super().__init__(connection)
        self.tell(lambda: self.raw.add_on_cancel_callback(self._on_cancel))

    def want(self, held: int, more: int, others: OtherQueues, *, starved: bool) -> None:
        """Have the broker send about `more` messages beyond the `held` ones."""
        if self.is_single_active and self._is_running:
            return
        now = time.monotonic()
        affordable = math.ceil(PREFETCH_BYTES / self._typical_bytes / (others.queues + 1))
        count = min(others.prefetch_count(held, more), affordable)
        is_needed = self._wanted < (2 if others.queues else 3) * count
        self._shrink_at = math.inf if is_needed else min(self._shrink_at, now + _SHRINK_AFTER)
        too_many = now > self._shrink_at or self._wanted > 2 * affordable
        room = others.room(held) - self.claim()
        if too_many or (starved and not self._wanted):
            self._change_to(int(max(min(count, room), 1)))
        elif starved and self._wanted < count <= room:
            self._change_to(count)
        elif starved and self._wanted <= min(held, room):
            # A queue gets more than its share only while the others claim little.
            is_uneven = held * others.queues >= 2 * others.claimed
            if is_uneven or count == affordable:
                self.tell(self._top_up)

    def claim(self) -> int:
        """The most that can be unacknowledged, counting a subscription that is about to start."""
        pending = self._wanted if self._wanted != self._prefetch else 0
        return len(self._unacked) - self._outstanding + self._prefetch + pending

    def stop(self) -> None:
        """Unsubscribe. Once this returns, nothing more arrives until the next `want`."""

        def start(reply: Reply) -> None:
            self._on_stopped = reply
            self._adjust()

        if self._is_running:
            self._wanted, self._is_running = 0, False
            self.ask(start)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Return once the broker has read these acknowledgements, on a channel that still lives."""
        tags = [delivery.receipt.tag for delivery in deliveries]
        size = sum([len(delivery.body) for delivery in deliveries])
        self.ask(lambda reply: self._ack(tags, size, reply))

    def ping(self) -> None:
        """Raise unless the broker still knows this channel, and so its leases."""
        self.ask(self._round_trip)

    def fail(self, error: BrokerError) -> None:
        super().fail(error)
        self.changed.set()

    def _change_to(self, count: int) -> None:
        self._wanted, self._is_running, self._shrink_at = count, True, math.inf
        self.tell(self._adjust)

    def _ack(self, tags: list[int], size: int, reply: Reply) -> None:
        if self.revived and self._cancel_revived_that_hold_only(set(tags)):
            # The acknowledgements come afterwards, or those subscriptions would receive again.
            self._round_trip(lambda _: self._ack(tags, size, reply))
            return
        self._spare_bytes += size
        acked = sum([self._unacked.pop(tag) == self._consumer_tag for tag in tags])
        self._outstanding -= acked
        self._adjust(acked)
        first_kept = next(iter(self._unacked), float("inf"))
        if leading := [tag for tag in tags if tag < first_kept]:
            self.raw.basic_ack(max(leading), multiple=True)
        for tag in tags:
            if tag > first_kept:
                self.raw.basic_ack(tag)
        self._round_trip(reply)

    def _round_trip(self, reply: Reply) -> None:
        self.raw.basic_qos(prefetch_count=self._prefetch, callback=reply)

    def _adjust(self, about_to_ack: int = 0) -> None:
        # A quorum queue counts a message that is on its way to a cancelled subscription as
        # redelivered. No message is on its way while the subscription is full.
        if self._wanted == self._prefetch and not self._on_stopped:
            return
        if self._timer is None:
            self._change_by = time.monotonic() + _EMPTY_WITHIN
        if self._outstanding + about_to_ack >= self._prefetch and not self._waits_to_be_empty():
            self._resubscribe()
        elif self._timer is None:
            self._start_timer()

    def _waits_to_be_empty(self) -> bool:
        would_revive = self._must_revive and self._outstanding > 0
        return would_revive and not self._on_stopped and time.monotonic() < self._change_by

    def _start_timer(self) -> None:
        def ring() -> None:
            if self._waits_to_be_empty():
                self._start_timer()
            else:
                self._resubscribe()

        self._timer = self.connection.raw.ioloop.call_later(_TRANSIT_SECONDS, ring)

    def _top_up(self) -> None:
        """Held messages have used up the prefetch count. A new subscription starts from zero."""
        if self._outstanding >= self._prefetch and not self.arrivals:
            self._resubscribe()

    def _resubscribe(self) -> None:
        if self._timer is not None:
            self.connection.raw.ioloop.remove_timeout(self._timer)
            self._timer = None
        if self.error or not self.raw.is_open:
            return
        if self._consumer_tag and self._must_revive and self._outstanding:
            self._cancel_and_revive(self._consumer_tag)
        self._cancel()
        self._prefetch = self._wanted
        self._round_trip(self._on_stopped or (lambda _: None))
        self._on_stopped = None
        if self._prefetch:
            self._spare_bytes = self._prefetch * self._typical_bytes + PREFETCH_BYTES
            self._consumer_tag = self.raw.basic_consume(self._queue, self._on_message)

    def _cancel(self) -> None:
        if self._consumer_tag:
            self._send_cancel(self._consumer_tag)
        self._consumer_tag, self._outstanding, self._prefetch = None, 0, 0

    def _send_cancel(self, consumer_tag: str) -> None:
        self.raw.basic_cancel(consumer_tag, callback=lambda _: None)
        # pika would reject what is still on its way, which would look like a lease expiry.
        self.raw._cancelled.discard(consumer_tag)

    def _cancel_and_revive(self, consumer_tag: str) -> None:
        """The cancel waits for no answer, so that the broker gets both requests together."""
        self.raw.basic_qos(prefetch_count=1)
        self.raw.basic_cancel(consumer_tag)
        # pika forgets a tag only when the answer comes.
        self.raw._cancelled.discard(consumer_tag)
        self.raw._consumers.pop(consumer_tag, None)
        self.raw.basic_consume(self._queue, self._on_message, consumer_tag=consumer_tag)
        self.revived.add(consumer_tag)
        self._consumer_tag = None

    def _cancel_revived_that_hold_only(self, tags: set[int]) -> bool:
        holding = {held_by for tag, held_by in self._unacked.items() if tag not in tags}
        emptied = self.revived - holding
        self.revived -= emptied
        for consumer_tag in emptied:
            self._send_cancel(consumer_tag)
        return bool(emptied)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        tag = method.delivery_tag
        delivery = delivery_of(tag, method.redelivered, properties, body)
        self._typical_bytes = max(len(body), self._typical_bytes * 0.9, 1)
        self._unacked[tag] = method.consumer_tag
        if self._spare_bytes < 0 and not delivery.lapses and not self.is_single_active:
            self._requeue_excess(tag)
        else:
            self._spare_bytes -= len(body)
            self._outstanding += method.consumer_tag == self._consumer_tag
            self.arrivals.append(delivery)
        if not self.changed.is_set():
            self.changed.set()

    def _requeue_excess(self, tag: int) -> None:
        """For when messages are far larger than those that the prefetch count was chosen for.

        A requeued message is counted one lease expiry, which is better than running out of memory.
        """

        def requeue(_answer: object) -> None:
            del self._unacked[tag]
            self.raw.basic_nack(tag)

        self._cancel()
        self._wanted = 0
        self._round_trip(requeue)  # After the cancel, or it would be sent here again.

    def _on_cancel(self, _frame: object) -> None:
        reason = (
            "RabbitMQ ended the subscription: the queue was deleted, its node is down, or a "
            "handler ran for longer than the broker's consumer_timeout"
        )
        self.fail(BrokerError(reason))
