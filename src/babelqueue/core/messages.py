"""The values that cross between the worker and a transport."""

from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.envelope.reading import Envelope
from babelqueue.envelope.summary import Summary, summarize
from babelqueue.exceptions import BabelQueueError

if TYPE_CHECKING:
    from concurrent.futures import Future

NO_HEADERS: Mapping[str, str] = MappingProxyType({})
REASON_HEADER = "bq-dead-letter-reason"
"""On a dead letter that had no room for its `dead_letter` member."""


class EnqueueOptions(Struct, frozen=True, kw_only=True):
    """How a new message enters its queue. Each option needs its own `Feature`."""

    priority: int = 0
    ttl: float | None = None
    dedupe_key: str | None = None
    own_id: str | None = None
    on_conflict: str = "raise"
    max_pending: int | None = None
    timeout: float = 0.0
    """How long to wait for room."""


class JobOptions(Struct, frozen=True):
    """What to tell the state store once the broker has confirmed a message."""

    track: bool | None = None
    """None follows the URN's handler."""
    debounce_key: str | None = None


class Outgoing(Struct, gc=False):
    """A message to write."""

    queue: str
    body: bytes
    summary: Summary
    """What brokers copy into their own properties, so that no transport parses a body."""
    headers: Mapping[str, str] = NO_HEADERS
    key: bytes | None = None
    delay: float = 0.0
    options: EnqueueOptions | None = None
    job_options: JobOptions | None = None

    def __repr__(self) -> str:
        return f"<Outgoing {len(self.body)} bytes to {self.queue!r}>"


Duplicates = Mapping[int, str]
"""The messages of a send that were left out because of their `dedupe_key` or id.

It maps each one's position in the batch to the id of the message that was there already.
"""
NO_DUPLICATES: Duplicates = MappingProxyType({})


def duplicates_among(duplicates: Duplicates, start: int, count: int) -> Duplicates:
    """One caller's part of a shared send, with positions counted from that caller's first."""
    if not duplicates:
        return NO_DUPLICATES
    return {at: duplicates[start + at] for at in range(count) if start + at in duplicates}


class Delivery(Struct, eq=False, gc=False):
    """A reserved message. Two deliveries are never equal, even with the same body."""

    body: bytes
    receipt: Any
    """Private to the consumer that made it."""
    headers: Mapping[str, str] = NO_HEADERS
    key: bytes | None = None
    lapses: int = 0
    """How often its lease has expired. A release keeps the count, and a retry clears it."""
    attempts: int | None = None
    """A count from the broker that replaces the body's."""
    min_attempts: int = 0
    """A count from the broker that the body's is raised to."""
    version: str | None = None
    """The schema version, if the broker states it outside the body."""
    expires_at: float | None = None
    crashes: int = 0
    """Set by the worker: how many workers died while this message ran alone."""
    envelope: Envelope | None = None
    """Set by middleware that has read the body ahead of the worker, so that it is read once."""
    extensions: Mapping[str, Any] | None = None
    """Set by the worker: the members of `meta.ext.babelqueue`."""
    run: Any = None
    """What the `jobs` package knows about it."""
    wait_sample: tuple[float, int] | None = None
    """Set by the worker, to measure its wait: when its queue was last empty, and its weight."""
    receives: int = 0
    """With `Traits.counts_receives`: how often it was reserved before, for whatever reason."""
    stays_for_retries: bool = False
    """Set by a worker that counts its failures itself: a retry should come back to this worker."""

    def again(self) -> "Delivery":
        """For a consumer that hands it out once more: without what the worker noted on it."""
        return replace(self, envelope=None, extensions=None, run=None, wait_sample=None)

    def __repr__(self) -> str:
        return f"<Delivery of {len(self.body)} bytes>"


class Action(Enum):
    ACK = "ack"
    """Remove the message."""
    RETRY = "retry"
    """Replace it with the copy, which has one more attempt, after the copy's delay."""
    DEAD_LETTER = "dead-letter"
    """Write the copy to its queue and, only once that is safe, remove the message."""
    RELEASE = "release"
    """Give it back unchanged after `delay`. With no delay it goes first, in the order given."""
    LEAVE = "leave"
    """Stop holding it, and let its lease expire."""


class Settlement(Struct):
    """What is to become of a delivery."""

    action: Action
    delivery: Delivery
    copy: Outgoing | None = None
    delay: float = 0.0
    error: str | None = None
    """Why the handler failed, for transports that can show it to an operator."""
    cause: BaseException | None = None
    """What the handler raised."""
    is_expired: bool = False
    """Whether it is an ack that drops a message whose ttl has ended."""
    resumed: "Future[None] | None" = None
    """For a release: a worker keeps the delivery instead, and starts it again when this is done."""

    def summary(self) -> Summary:
        return self.copy.summary if self.copy else summarize(self.delivery.body)


class Failure(Struct):
    """A settlement that did not happen. Unless the error is `LeaseLostError`, it is still held."""

    settlement: Settlement
    error: BabelQueueError


class ReceivedMessage(Struct):
    """What the raw `pop` gives. Bytes that are not UTF-8 appear as surrogate escapes."""

    body: str
    queue: str
    handle: Any = None
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"<ReceivedMessage from {self.queue!r}>"
