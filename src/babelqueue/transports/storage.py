"""`app.storage`: the messages, workers and upkeep of a queue that is kept in a database."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta

from msgspec import Struct

from babelqueue.exceptions import TransportError, UnsupportedError

KEEP_EXPIRED = timedelta(days=7)


class StoredMessage(Struct, frozen=True, kw_only=True):
    """Times are Unix seconds."""

    position: int
    """Pass it as `after` to get the next page."""
    id: str
    urn: str
    queue: str
    state: str
    attempts: int
    priority: int
    last_error: str | None
    enqueued_at: float
    due_at: float | None
    expires_at: float | None
    died_at: float | None
    leased_until: float | None
    holder: str | None
    """The worker's host and process id."""
    headers: dict[str, str]
    body: bytes

    def __repr__(self) -> str:
        return f"<StoredMessage {self.id!r}, {self.state} on {self.queue!r}>"


class WorkerInfo(Struct, frozen=True):
    name: str
    """Its host and process id."""
    queue: str
    started_at: float
    seen_at: float
    alive: bool
    """False once it has been silent for longer than its lease."""


class Maintenance(Struct, frozen=True, kw_only=True):
    """How many of each `maintain` dealt with, or would in a dry run."""

    reclaimed: int
    expired: int
    removed_finished: int
    removed_expired: int
    removed_dead: int
    removed_workers: int
    removed_retries: int
    removed_claims: int
    removed_state: int
    freed_bytes: int
    """In a dry run, only the space that is unused already."""


class Durability(Struct, frozen=True):
    journal_mode: str
    synchronous: str

    @property
    def survives_power_loss(self) -> bool:
        return self.journal_mode == "wal" and self.synchronous in ("full", "extra")


class NoQueueError(TransportError):
    """The file or the schema does not exist, as opposed to a server that does not answer."""


class Storage(ABC):
    """What a transport with `Feature.STORAGE` offers. Reading never changes a message."""

    is_in_memory = False
    """Whether its messages are lost when this process ends."""

    @abstractmethod
    def check_exists(self) -> None:
        """Raise `TransportError` if the first use would create a new, empty database."""

    @abstractmethod
    def queues(self) -> list[str]:
        """The names of the queues that hold a message, dead-letter queues included."""

    @abstractmethod
    def messages(
        self, queue: str, state: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[StoredMessage]:
        """One page, in order of arrival. `state` is one of `browser.STATES`, or None for all."""

    @abstractmethod
    def inspect(self, queue: str, id: str) -> StoredMessage:
        """Raises `MessageNotFoundError`."""

    @abstractmethod
    def delete(self, queue: str, id: str) -> None:
        """Delete a message in any state. A worker that holds it loses its lease."""

    @abstractmethod
    def workers(self) -> list[WorkerInfo]: ...

    @abstractmethod
    def end_next_delay(self, queues: Sequence[str]) -> bool:
        """Make the delayed message that is due first ready now. False if there is none."""

    @abstractmethod
    def maintain(
        self,
        *,
        keep_expired: float | timedelta = KEEP_EXPIRED,
        keep_dead: float | timedelta | None = None,
        keep_retries: float | timedelta | None = None,
        dry_run: bool = False,
    ) -> Maintenance:
        """Delete what is older than its retention, while workers carry on. None keeps for ever."""

    @abstractmethod
    def durability(self) -> Durability: ...

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the queue while it stays in use. The copy appears whole or not at all."""
        raise UnsupportedError("babelqueue cannot back up this database; use the database's tools")

    def check_integrity(self) -> list[str]:
        """The problems that the database finds in its own files; empty if there are none."""
        raise UnsupportedError("babelqueue cannot check this database; use the database's tools")
