"""The side of a transport that operators use: counting, scanning and setting up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from babelqueue.core.closing import Closeable
from babelqueue.core.messages import Delivery, Duplicates, Outgoing


class Destination(Protocol):
    """The part of a `Transport` that `Scan.forward` needs."""

    def send(self, messages: Sequence[Outgoing]) -> Duplicates | None: ...


class Counts(Struct, frozen=True):
    """The size of one queue; None where a broker cannot tell."""

    ready: int | None
    delayed: int | None
    in_flight: int | None
    expired: int = 0
    oldest_age: float | None = None
    """Seconds for which the first of the ready messages has been ready."""
    overdue: int = 0
    """Delayed messages that are well past their time, because nothing has moved them back."""


class Resource(Struct, frozen=True):
    """Something on the broker that `setup` creates if it is missing."""

    kind: str
    """Such as "topic" or "redrive policy"."""
    name: str
    existed: bool


class Scan(Closeable):
    """One pass over the messages that were ready when it began, for one thread.

    Whatever is not removed stays, in its order where the broker allows, even after a crash.
    """

    @abstractmethod
    def __iter__(self) -> Iterator[list[Delivery]]:
        """Batches of about `BATCH_BYTES` at most. Iterate once."""

    @abstractmethod
    def remove(self, deliveries: Sequence[Delivery]) -> None:
        """Delete some of the latest batch for good."""

    def remove_all(self, note: Callable[[list[Delivery]], object]) -> int:
        """As `Admin.purge` for this pass, but `note` is shown each batch. Returns how many."""
        total = 0
        for batch in self:
            note(batch)
            self.remove(batch)
            total += len(batch)
        return total

    def forward(
        self, copies: Mapping[Delivery, Outgoing], transport: Destination
    ) -> Duplicates | None:
        """As `send`, for copies of the latest batch. Override it to keep what `Delivery` hides."""
        return transport.send(list(copies.values()))

    def close(self) -> None:
        """Give back whatever the pass holds. Never raises."""


class Admin(ABC):
    """What operators need, off the hot path."""

    scan_holds_messages = True
    """Whether a scan hides what it reads from consumers. It matters only without a `Browser`."""
    ages_from_creation = False
    """Whether `oldest_age` can include time for which a message was delayed or dead."""

    @abstractmethod
    def count(self, queue: str) -> Counts: ...

    @abstractmethod
    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        """Where a broker cannot say that there is no more, `wait` quiet seconds end the pass."""

    def purge(self, queue: str) -> int:
        """Delete the ready messages, and delayed ones where the broker can. Returns how many."""
        with self.scan(queue) as scan:
            return scan.remove_all(lambda batch: None)

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        """Create whatever the two queues need and lack. By default they need nothing."""
        return []

    def setup_script(self) -> str | None:
        """The SQL that `setup` runs on a new database, if there is any. It connects to nothing."""
        return None

    def risks(self) -> list[str]:
        """A sentence for each setting of the broker that can lose messages, with its remedy.

        Empty if the broker will not say.
        """
        return []
