"""The interface through which a scenario uses a library."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

Data = dict[str, Any]
Handler = Callable[[Data, Any], Any]
URN = "urn:shop:orders:created"
ENVELOPE_OVERHEAD = 241
"""The bytes that an envelope adds to its payload."""


class Driver(ABC):
    """Connected, and ready to be timed, once it is constructed."""

    is_async = False
    """Whether its handlers are coroutine functions."""
    padding = 0
    """Bytes to add to each payload, so that a store with no envelope writes as much as we do."""

    def __init__(self, url: str, queue: str) -> None:
        self.url = url
        self.queue = queue
        self.connect()

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def publish_each(self, payloads: Iterable[Data]) -> None: ...

    def publish_many(self, payloads: Iterable[Data]) -> None:
        """The fastest way to publish in bulk, which for some libraries is one at a time."""
        self.publish_each(payloads)

    def publish_at_priority(self, payloads: Iterable[Data], priority: int) -> None:
        """In bulk, for libraries that have priorities."""
        raise NotImplementedError

    def publish_from_tasks(self, shares: list[Iterable[Data]]) -> None:
        """For async libraries: one task for each share, which publishes one at a time."""
        raise NotImplementedError

    @abstractmethod
    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        """Handle and acknowledge `count` messages, or fewer if the queue runs dry."""


async def publish_concurrently(
    publish: Callable[[Data], Any], shares: list[Iterable[Data]]
) -> None:
    import asyncio

    async def one_by_one(share: Iterable[Data]) -> None:
        for data in share:
            await publish(data)

    await asyncio.gather(*map(one_by_one, shares))


class Countdown:
    """Wraps a handler and counts its runs, for workers that cannot stop after `count` messages."""

    def __init__(self, count: int, handler: Handler) -> None:
        self._count = count
        self._handler = handler
        self._runs = itertools.count(1)
        self.done = threading.Event()

    def handle(self, data: Data, meta: Any = None) -> None:
        self._handler(data, meta)
        if next(self._runs) == self._count:
            self.done.set()

    def run(self, worker: Callable[[], object]) -> None:
        """Returns after `count` runs. The worker's thread lives until the process ends."""
        threading.Thread(target=worker, daemon=True).start()
        self.done.wait()
