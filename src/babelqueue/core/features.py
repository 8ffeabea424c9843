"""How one transport differs from another, as data."""

import math
from enum import StrEnum

from msgspec import Struct

from babelqueue.core.messages import Action
from babelqueue.exceptions import UnsupportedError

MAX_MESSAGE_BYTES = 16 * 2**20


class Feature(StrEnum):
    """An ability that only some transports have. The contract suite tests each that is claimed."""

    PRIORITY = "priority"
    """Ready messages with a higher `EnqueueOptions.priority` are handed out first."""
    EXPIRY = "expiry"
    """The broker itself expires a message after its `EnqueueOptions.ttl`.

    Without this feature, the expiry travels in the envelope and the worker drops the message.
    """
    DEDUPE = "deduplication"
    """At most one waiting or running message in a queue has a given `dedupe_key`."""
    OWN_IDS = "own ids"
    """The caller can choose a message's id, and what happens if its queue already has that id."""
    ORDERED_KEYS = "ordered keys"
    """Messages that share a key are handed out in order, and to one consumer at a time."""
    STRICT_KEY_ORDER = "strict key order"
    """A message that is delayed, or waits for a retry, holds back later ones with its key."""
    BACKPRESSURE = "backpressure"
    """`send` waits for room in a queue that holds `EnqueueOptions.max_pending` messages."""
    ATOMIC_BATCHES = "atomic batches"
    """`send` commits all of its messages or none."""
    PUBLISH_WITH_ACK = "publishing with an ack"
    """`Consumer.ack_and_send` commits an ack and new messages together."""
    BROWSING = "browsing"
    """`Transport.browser` lists queues, and reads messages in any state without side effects."""
    STORAGE = "database storage"
    """`Transport.storage` lists workers, applies retention and makes backups."""


_REMEDIES = {
    Feature.ATOMIC_BATCHES: "publish through an outbox",
    Feature.PUBLISH_WITH_ACK: "publish through an outbox",
    Feature.BROWSING: "wait for a worker to take it",
    Feature.STORAGE: "look with 'babelqueue peek'",
}


class Traits(Struct, frozen=True, kw_only=True):
    """How a transport differs from the others, as data."""

    name: str
    """For errors: "Redis (Laravel layout)"."""
    system: str = "babelqueue"
    """The broker's name in OpenTelemetry's `messaging.system`."""
    group: str | None = None
    """The consumer group that it reads in, on a broker that has them."""
    renew_every: float | None
    """Seconds between renewals of held deliveries; None if leases never expire."""
    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_delay: float = math.inf
    retry_delays: tuple[float, ...] = ()
    """Seconds after each failure, if the broker sets them and ignores the app's backoff."""
    headers: bool = True
    features: frozenset[Feature] = frozenset()
    counts_receives: bool = False
    """Whether the broker has one count for retries, releases and lease expiries."""
    unrecorded_poison: Action = Action.ACK
    """What becomes of poison when dead-lettering is off."""
    unrecorded_version: Action = Action.ACK
    """What becomes of an unsupported schema version when dead-lettering is off."""

    def require(self, feature: Feature, needed_by: str) -> None:
        if feature not in self.features:
            raise self.unsupported(feature, needed_by)

    def unsupported(self, feature: Feature, needed_by: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} does not support {feature}, which {needed_by} needs; "
            f"{_REMEDIES.get(feature, 'leave it out')}, or use PostgreSQL or the embedded queue"
        )
