"""The parsed options of a worker command."""

from collections.abc import Sequence

import click
from msgspec import Struct

from babelqueue import BabelQueue
from babelqueue.worker.queue_order import Order


class WorkerOptions(Struct, kw_only=True):
    target: str | None
    url: str | None
    state: str | None
    queues: Sequence[str]
    order: Order
    weights: Sequence[tuple[str, int]]
    concurrency: int | None
    burst: bool
    outbox: str | None
    processes: int | None
    max_messages: int | None
    max_memory: int | None
    reload: bool
    log_format: str | None
    """None leaves logging as it is."""
    http_port: int | None
    http_host: str
    supervisor: int | None
    """In a supervised process, the descriptor of its socket."""
    stop_after: int | None = None
    """A number of messages after which the worker ends, with no replacement."""
    idle_timeout: float = 1.0

    def __post_init__(self) -> None:
        if self.order and self.weights:
            raise click.UsageError("give either --order strict or --weight, not both")
        if self.reload and self.burst:
            raise click.UsageError("--reload runs until it is stopped, so leave out --burst")

    @property
    def is_supervised(self) -> bool:
        return bool(self.processes or self.max_messages or self.max_memory or self.reload)

    def run(self, app: BabelQueue) -> int:
        """Consume in this process, and return how many messages were delivered."""
        queues = app.queues_to_consume(self.queues)
        waits_for_all = self.max_messages and not self.burst
        return app.run(
            queues,
            burst=self.burst,
            concurrency=self.concurrency,
            max_messages=self.max_messages or self.stop_after,
            timeout=None if waits_for_all else self.idle_timeout,
            order=self._weights_of(queues) if self.weights else self.order,
        )

    def _weights_of(self, queues: list[str]) -> dict[str, int]:
        for name, _ in self.weights:
            if name not in queues:
                raise click.UsageError(
                    f"--weight names {name!r}, but the worker consumes "
                    f"{', '.join(map(repr, queues))}; name each of its queues with --queue"
                )
        return dict.fromkeys(queues, 1) | dict(self.weights)
