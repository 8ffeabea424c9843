"""How one transport differs from another, as data."""

import math

from msgspec import Struct

from babelqueue.core.messages import Action

MAX_MESSAGE_BYTES = 16 * 2**20


class Traits(Struct, frozen=True, kw_only=True):
    """How a transport differs from the others, as data."""

    name: str
    """For errors: "Redis (Laravel layout)"."""
    system: str = "babelqueue"
    """The broker's name in OpenTelemetry's `messaging.system`."""
    group: str | None = None
    """The consumer group that it reads in, on a broker that has them."""
    renew_every: float | None
    """Seconds between renewals of held deliveries; None if leases never lapse."""
    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_delay: float = math.inf
    retry_delays: tuple[float, ...] = ()
    """Seconds after each failure, if the broker sets them and ignores the app's backoff."""
    headers: bool = True
    keys: bool = False
    """Whether messages may have keys. The worker runs those that share one in order."""
    placement: bool = False
    """Whether it honours `Placement`, and commits a batch all or none."""
    counts_receives: bool = False
    """Whether the broker counts every receive as an attempt, so that a release uses one."""
    unrecorded_poison: Action = Action.ACK
    """What becomes of poison when dead-lettering is off."""
    unrecorded_version: Action = Action.ACK
    """What becomes of an unsupported schema version when dead-lettering is off."""
