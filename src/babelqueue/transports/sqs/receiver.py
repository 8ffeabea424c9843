"""Polls on threads of its own, for no more messages than the last `take` had room for.

Without a state store, a message that is fetched and not run loses an attempt.
"""

import threading
import time
from collections.abc import Sequence

from msgspec import Struct

from babelqueue.core.batching import BATCH_BYTES, take_batch
from babelqueue.core.messages import Delivery
from babelqueue.transports.sqs import mapping
from babelqueue.transports.sqs.batches import MAX_ENTRIES, PARALLEL_REQUESTS
from babelqueue.transports.sqs.leases import Leases, Receipt
from babelqueue.transports.sqs.service import Service
from babelqueue.transports.sqs.snoozing import Copies

BRIEF_POLL = 1
"""Seconds. `close` waits for a poll this short; polls grow longer while the queue stays empty."""
LONG_POLL_LEASE = 5
"""Seconds. A longer poll leases for only this long, since its process may exit before it ends."""
UNTAKEN_SECONDS = 1.0
"""A message that nobody takes for this long goes back to the other workers."""
_SHORT_POLL_PAUSE = 0.2
_ROUND_TRIP = 0.1
"""During a backlog, `take` waits this long for its poll. Otherwise a worker would offer the same
room to its other queues, and receive more than it can run."""


class Poll(Struct, eq=False):
    size: int
    wait: int


class Receiver:
    def __init__(self, service: Service, queue: str, leases: Leases, copies: Copies) -> None:
        self._service = service
        self._queue = queue
        self._leases = leases
        self._copies = copies
        # A FIFO batch can have several messages of one group. Each retry of the first would give
        # the others back, and so use their attempts.
        self._poll_size = 1 if service.settings.fifo else MAX_ENTRIES
        self._max_incoming = self._poll_size
        """How many messages may be on their way. It grows while polls come back full."""
        self._changed = threading.Condition()
        self._ready: list[Delivery] = []
        self._polls: list[Poll] = []
        self._error: Exception | None = None
        self._has_answered = False
        self._has_backlog = self._has_found_any = False
        """Whether the latest poll came back full, and whether it brought anything."""
        self._is_closing = self._is_closed = False
        self._found_at = time.monotonic()

    def take(self, limit: int, wait: float, may_overstay: bool) -> list[Delivery]:
        if wait and may_overstay and self._has_backlog:
            wait = max(wait, _ROUND_TRIP)
        deadline = time.monotonic() + wait
        with self._changed:
            if not (wait or self._polls or self._ready):
                self._has_answered = False  # A caller who cannot wait still gets one short poll.
            while not (taken := self._pop(limit)):
                if error := self._error:
                    self._error = None
                    raise error
                left = deadline - time.monotonic()
                if left > 0 or not wait or not self._has_answered:
                    self._start_polls(limit)
                if left <= 0 and self._has_answered:
                    self._has_backlog = False
                    return []
                # Until SQS has answered once, nothing says that the queue is empty.
                self._changed.wait(left if self._has_answered else None)
            self._start_polls(limit - len(taken), whole_only=True)
            return taken

    def has_backlog(self) -> bool:
        """SQS's count lags, so it is believed only until a poll comes back empty."""
        has_more = self._has_found_any and self._service.count_visible(self._queue) > 0
        return has_more or bool(self._ready)

    def close(self) -> None:
        with self._changed:
            # Nothing goes back until the polls have ended. Otherwise each of them in turn would
            # receive the same message, and use one of its attempts.
            self._is_closing = True
            self._changed.wait_for(
                lambda: all(poll.wait > BRIEF_POLL for poll in self._polls), 2 * BRIEF_POLL
            )
            self._is_closing, self._is_closed = False, True
            untaken = self._withdraw(self._ready)
        self._leases.give_back(untaken)

    def _pop(self, limit: int) -> list[Delivery]:
        self._ready = [delivery for delivery in self._ready if delivery.receipt.is_held()]
        return self._withdraw(take_batch(self._ready, lambda each: len(each.body), limit))

    def _withdraw(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Remove and return those of `deliveries` that are still here."""
        wanted = set(deliveries)
        if found := [delivery for delivery in self._ready if delivery in wanted]:
            self._ready = [delivery for delivery in self._ready if delivery not in wanted]
            self._changed.notify_all()
        return found

    def _start_polls(self, limit: int, whole_only: bool = False) -> None:
        room = min(limit, self._max_incoming) - len(self._ready) - sum(p.size for p in self._polls)
        while room >= (self._poll_size if self._polls or whole_only else 1):
            self._start_poll(Poll(min(room, self._poll_size), self._next_wait()))
            room -= self._poll_size

    def _start_poll(self, poll: Poll) -> None:
        threading.Thread(target=self._run, args=[poll], name="babelqueue-sqs", daemon=True).start()
        self._polls.append(poll)

    def _next_wait(self) -> int:
        if not self._has_answered:
            return 0
        idle = time.monotonic() - self._found_at
        return min(max(int(idle / 2), BRIEF_POLL), self._service.settings.wait_time)

    def _run(self, poll: Poll) -> None:
        found: list[Delivery] = []
        error = None
        try:
            found = self._receive(poll)
        except Exception as failure:
            error = failure
        with self._changed:
            self._error = error
            self._has_answered |= error is None
            self._has_backlog, self._has_found_any = len(found) == poll.size, bool(found)
            self._adapt(poll, found)
            self._polls.remove(poll)
            self._changed.notify_all()
            if not self._is_closed:
                self._ready += found
                ours, timeout = set(found), min(UNTAKEN_SECONDS, self._leases.seconds / 3)
                self._changed.wait_for(lambda: ours.isdisjoint(self._ready), timeout)
                found = [] if self._is_closing else self._withdraw(found)
        self._leases.give_back(found)

    def _receive(self, poll: Poll) -> list[Delivery]:
        lease = self._leases.seconds
        term = min(lease, LONG_POLL_LEASE) if poll.wait > BRIEF_POLL else lease
        messages = self._service.receive(self._queue, poll.size, poll.wait, term)
        now = time.monotonic()
        found = []
        for message in messages:
            self._found_at = now
            delivery = mapping.delivery_of(message, Receipt(message, now, now + term))
            found.append(delivery)
            del message["Body"]  # the delivery has it, and it can be large
            delivery.lapses = mapping.most_lease_expiries(message, lease, time.time())
        found = self._copies.pass_on_early(found)
        if term < lease and not self._is_closed:
            errors = self._leases.extend(found)
            if errors and len(errors) == len(found):
                raise errors[0]
            found = [delivery for at, delivery in enumerate(found) if at not in errors]
        if not messages and not self._service.settings.wait_time:
            time.sleep(_SHORT_POLL_PAUSE)
        return found

    def _adapt(self, poll: Poll, found: Sequence[Delivery]) -> None:
        if not found:
            self._max_incoming = min(self._max_incoming, self._poll_size)
            return
        affordable = BATCH_BYTES // max(len(delivery.body) + 1 for delivery in found)
        incoming = self._max_incoming + len(found)
        if len(found) < poll.size:
            incoming = max(self._max_incoming - self._poll_size, self._poll_size)
        incoming = min(incoming, affordable, PARALLEL_REQUESTS * self._poll_size)
        self._max_incoming = max(incoming, 1)
