"""What a store must do, and the writer that fills one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

from babelqueue.codec import UNNAMED_QUEUE, EnvelopeCodec
from babelqueue.core.validation import check_duration, check_queue_name
from babelqueue.envelope.reading import NO_IDENTITY
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.schema import Schema, SchemaProvider, Schemas
from babelqueue.schema.cleartext import refuse_cleartext

DEFAULT_TABLE = "babelqueue_outbox"
DEFAULT_LEASE = 30.0


@dataclass
class OutboxRecord:
    """A row that waits to be published. `attempts` counts its failures."""

    id: str
    body: str = field(repr=False)
    queue: str
    attempts: int = 0
    options: str = field(default="", repr=False)
    """For a row that `publish` saved: its delay, key, headers and enqueue options, as JSON."""


@runtime_checkable
class OutboxStore(Protocol):
    """All that a store of your own needs."""

    def save(self, encoded: str, queue: str) -> str:
        """Add a row in the caller's transaction, and return its id."""

    def fetch_unpublished(self, limit: int) -> list[OutboxRecord]:
        """Up to `limit` rows, oldest first."""

    def mark_published(self, ids: list[str]) -> None: ...

    def mark_failed(self, id: str, error: str) -> None:
        """Count an attempt, and keep the row."""


class LeasingStore(OutboxStore, ABC):
    """A store that several relays can share.

    Each row has a time at which it is due: 0 when new, and otherwise the end of its lease or of
    its wait after a failure. `holder` is unique to one call of `reserve`.
    """

    def __init__(self, lease: float | timedelta) -> None:
        self.lease = check_duration("lease", lease)

    @abstractmethod
    def reserve(self, holder: str, limit: int) -> list[OutboxRecord]:
        """Lease the rows that have been due for longest, and return them oldest first."""

    @abstractmethod
    def renew(self, holder: str, ids: Sequence[str]) -> None:
        """Extend the leases that `holder` still has."""

    @abstractmethod
    def release(self, holder: str, ids: Sequence[str], error: str, delay: float) -> None:
        """Count a failure of each row that `holder` still has, and make it due after `delay`."""


class Outbox:
    """Saves envelopes in a store. It never talks to a broker. `schemas` is as for an app."""

    def __init__(
        self,
        store: OutboxStore,
        *,
        schemas: Mapping[str, Schema] | SchemaProvider | Schemas | None = None,
    ) -> None:
        self._store = store
        self._schemas = schemas if isinstance(schemas, Schemas | None) else Schemas(schemas)

    def write(self, envelope: Mapping[str, Any]) -> str:
        """Save `envelope` for the queue in its `meta`, or else the app's. Returns the row's id."""
        if not isinstance(envelope, Mapping) or not (urn := EnvelopeCodec.urn(envelope)):
            raise ConfigurationError(f"{NO_IDENTITY}; make an envelope with EnvelopeCodec.make")
        meta = envelope.get("meta")
        queue = meta.get("queue") if isinstance(meta, Mapping) else None
        encoded = EnvelopeCodec.encode(envelope)
        body = encoded.encode()
        refuse_cleartext(body)
        if self._schemas:
            self._schemas.check_outgoing(urn, body)
        return self._store.save(encoded, check_queue_name(queue or UNNAMED_QUEUE))


def records_of(rows: Iterable[tuple[Any, ...]]) -> list[OutboxRecord]:
    return [
        OutboxRecord(str(id), body, queue or UNNAMED_QUEUE, *rest)
        for id, body, queue, *rest in rows
    ]


def stored_queue(queue: str) -> str:
    """The queue to store: none for a row that goes to the default queue of the relay's app."""
    return "" if queue is UNNAMED_QUEUE else queue


def row_numbers(ids: Sequence[str]) -> list[int]:
    try:
        return [int(id) for id in ids]
    except (TypeError, ValueError):
        raise ConfigurationError("a row's id must be one that this store's `save` gave") from None


def open_transaction_error() -> ConfigurationError:
    return ConfigurationError(
        "the relay's connection is inside a transaction, whose rows may yet be rolled back; "
        "commit first, or give the relay a connection of its own"
    )


def database_error(table: str, error: Exception) -> TransportError:
    # An error's later lines may quote a row.
    reason = str(error).partition("\n")[0]
    return TransportError(f"cannot use the outbox table {table!r}: {reason}")
