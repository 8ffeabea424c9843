"""The arguments of `app.consume` and `app.serve`, and their checks."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from msgspec import Struct

from babelqueue.core.validation import check_count
from babelqueue.exceptions import ConfigurationError, seconds
from babelqueue.worker.queue_order import Order

Queues = str | Sequence[str] | Mapping[str, int] | None


class RunOptions(Struct):
    queues: Queues
    max_messages: int | None
    timeout: float | timedelta | None
    burst: bool
    concurrency: int | None
    order: Order

    def __post_init__(self) -> None:
        if self.concurrency is not None:
            check_count("concurrency", self.concurrency)
        if self.max_messages is not None:
            check_count("max_messages", self.max_messages, least=0)
        if self.burst and self.timeout is None:
            raise ConfigurationError("burst ends after `timeout` idle seconds, so it needs one")
        # Weights name the queues too, so they may be given as either argument.
        if isinstance(self.queues, Mapping) and self.order is None:
            self.order = self.queues
        elif isinstance(self.order, Mapping) and not self.queues:
            self.queues = self.order

    @property
    def is_finite(self) -> bool:
        return self.burst or self.max_messages is not None

    @property
    def idle_timeout(self) -> float | None:
        """None for a run that waits for messages until it is stopped."""
        if self.is_finite and self.timeout is not None:
            return seconds("timeout", self.timeout)
        return None
