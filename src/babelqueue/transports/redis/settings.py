"""What a transport shares with its consumers."""

import math
from collections.abc import Callable

from msgspec import Struct

from babelqueue.backends.redis.connections import Connect, Connection
from babelqueue.backends.redis.pools import BoundedPool
from babelqueue.transports.redis.layouts import Layout


class Settings(Struct, frozen=True, kw_only=True):
    connect: Connect
    shared: BoundedPool
    """The connections on which consumers reserve and settle."""
    layout: Layout
    clock: Callable[[], float] | None
    """None to use Redis's clock."""
    lease: float
    """Whole seconds, or infinity."""
    recovers_expired: bool
    migration_limit: int
    """How many due messages one `reserve` moves from each sorted set."""

    def now(self, connection: Connection, key: str) -> float:
        return self.clock() if self.clock else connection.now(key)

    def deadline(self, now: float) -> float:
        return math.floor(now) + self.lease

    def __repr__(self) -> str:
        return f"<Settings for {self.layout.name}>"  # `connect` holds the password
