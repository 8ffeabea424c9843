"""The interface of a state store: small, batched, and the same on every server."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.backends import Backend
from babelqueue.exceptions import ConfigurationError, TransportError

ABSENT = b""
"""As `if_version`: there must be no record."""

VERSION_BYTES = 8
MAX_TTL = 100 * 365 * 24 * 3600
_COUNTER = re.compile(rb"-?\d{1,15}")


class StoreRefusedError(TransportError):
    """The server is up, but does not let this user at the store."""


class Key(NamedTuple):
    collection: str
    """The kind of record, as an identifier such as `jobs`."""
    name: str
    """Any text, though not empty in a partition. Lone surrogates are stored as escapes."""
    partition: str = ""
    """Records of one partition can be written together, and listed by `scan`.

    Records without a partition cost less, and are spread over the nodes of a cluster.
    """

    @property
    def shard(self) -> str:
        """Keys that have the same shard are on the same server, whatever their collection."""
        return self.partition or self.name


class Record(Struct, frozen=True, gc=False):
    value: bytes
    version: bytes
    """Opaque. Each write makes a new one, which the key has never had, even before a delete."""


class Put(Struct, frozen=True, gc=False):
    key: Key
    value: bytes
    ttl: float
    """Seconds from this write until the record expires."""
    if_version: bytes | None = None
    """The version that the record must have, or `ABSENT`. None writes in any case."""


class Delete(Struct, frozen=True, gc=False):
    key: Key
    if_version: bytes | None = None


class Add(Struct, frozen=True, gc=False):
    """Adds to a counter: a record whose value is a decimal integer of at most 15 digits.

    A missing record counts as 0. Any other value fails the group, as a wrong version does.
    """

    key: Key
    amount: int
    ttl: float
    if_version: bytes | None = None


Write = Put | Delete | Add
Group = Sequence[Write]


class Outcome(Struct, frozen=True, gc=False):
    applied: bool
    records: list[Record | None]
    """What each key of the group holds now, so that a conflict can be retried without a `get`."""


class Page(Struct, frozen=True):
    records: dict[str, Record]
    """By name, in order. There may be fewer than were asked for, even none, before the end."""
    cursor: str | None
    """Where the next page starts; None after the last page."""


class Stored(Protocol):
    """Something that has one record, and remembers it as it was last seen."""

    record: Record | None

    @property
    def key(self) -> Key: ...


S = TypeVar("S", bound=Stored)
T = TypeVar("T")


class Entry(Struct, Generic[T], gc=False):
    """A `Stored` for any value."""

    key: Key
    value: T
    record: Record | None = None


Sql = tuple[str, Sequence[object]]
"""A statement and its values."""


class SqlWriting(ABC):
    """A store in a SQL database, whose records a caller's own transaction can write."""

    @abstractmethod
    def is_on(self, backend: Backend) -> bool:
        """Whether it is in that transport's database."""

    @abstractmethod
    def sql_to_get(self, key: Key) -> Sql:
        """It gives a row of the record's value and version, or none."""

    @abstractmethod
    def sql_to_put(self, puts: Sequence[Put]) -> list[Sql]:
        """Each put has an `if_version`, and does nothing unless that holds."""

    def sql_to_prepare(self) -> list[Sql]:
        return []


class StateStore(ABC):
    """Thread-safe and fork-safe. It connects on first use, and again after `close`.

    A server that cannot be used raises `TransportError`.
    """

    @abstractmethod
    def now(self) -> float:
        """Unix time by the store's clock, on which all hosts agree."""

    @abstractmethod
    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        """The record of each key; None if it is missing or has expired."""

    @abstractmethod
    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        """Apply each group whole, or not at all if one of its conditions fails.

        The keys of a group are distinct and have one `shard`. Groups of one shard are applied in
        order. After an error, any of the groups may have been applied. Without `durable`, the
        store need not wait for the disk, so a power cut may undo the writes.
        """

    @abstractmethod
    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        """The records of a partition whose names come after `cursor`, in code point order."""

    @abstractmethod
    def close(self) -> None:
        """Close its connections. The records stay."""

    def exists(self) -> bool:
        """False if the first use would create a new, empty store."""
        return True

    def scan_all(self, collection: str, partition: str) -> Iterator[tuple[str, Record]]:
        """Each name in the partition, with its record."""
        cursor: str | None = ""
        while cursor is not None:
            page = self.scan(collection, partition, cursor, 500)
            yield from page.records.items()
            cursor = page.cursor

    def read(self, items: Sequence[Stored]) -> None:
        for item, record in zip(items, self.get([each.key for each in items]), strict=True):
            item.record = record

    def update_all(
        self, items: Sequence[S], decide: Callable[[S], Write | None], *, durable: bool
    ) -> None:
        """Apply each item's write, and decide again for those whose records had changed.

        `decide` must make its write conditional on `version_of(item.record)`.
        """
        while writes := [(item, write) for item in items if (write := decide(item))]:
            outcomes = self.commit([(write,) for _, write in writes], durable=durable)
            conflicts = []
            for (item, _), outcome in zip(writes, outcomes, strict=True):
                item.record = outcome.records[0]
                if not outcome.applied:
                    conflicts.append(item)
            items = conflicts

    def update(
        self,
        key: Key,
        decide: Callable[[Record | None], Write | None],
        *,
        guess: Record | None = None,
        durable: bool = True,
    ) -> Outcome:
        """Apply the write that `decide` chooses for the key's record, with no write in between.

        `decide` is first given `guess`, which saves a read if it is right, and is called again
        after each conflict. It returns None to leave the record as it is.
        """
        entry = Entry(key, None, guess)
        chosen: list[Write | None] = []

        def conditional(entry: Stored) -> Write | None:
            chosen.append(write := decide(entry.record))
            return write and replace(write, if_version=version_of(entry.record))

        self.update_all([entry], conditional, durable=durable)
        if chosen == [None]:  # Nothing has tested the guess.
            self.read([entry])
            self.update_all([entry], conditional, durable=durable)
        return Outcome(chosen[-1] is not None, [entry.record])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _page(self, collection: str, partition: str, names: list[str], limit: int) -> Page:
        """For `scan`: the records of the listed names, without those that have expired."""
        found = self.get([Key(collection, name, partition) for name in names])
        records = {name: record for name, record in zip(names, found, strict=True) if record}
        return Page(records, names[-1] if len(names) == limit else None)


def new_version() -> bytes:
    """Random, because a counter would have to outlive its record."""
    return os.urandom(VERSION_BYTES)


def version_of(record: Record | None) -> bytes:
    return record.version if record else ABSENT


def is_allowed(write: Write, found: Record | None) -> bool:
    """Whether the write's conditions hold for the key's present record."""
    if found and isinstance(write, Add) and not _COUNTER.fullmatch(found.value):
        return False
    return write.if_version in (None, version_of(found))


def value_after(write: Put | Add, found: Record | None) -> bytes:
    if isinstance(write, Put):
        return write.value
    return b"%d" % (write.amount + (int(found.value) if found else 0))


def check_groups(groups: Sequence[Group]) -> None:
    """Every store applies these rules, so that code tested on one of them works on the others."""
    for group in groups:
        for write in group:
            key = write.key
            if not key.collection.isidentifier() or (key.partition and not key.name):
                raise ConfigurationError(f"{key} needs a name, and an identifier as its collection")
            if not isinstance(write, Delete) and not 0 < write.ttl <= MAX_TTL:
                raise ConfigurationError(
                    f"the ttl of {key} must be over 0 seconds, up to 100 years, not {write.ttl!r}"
                )
            if isinstance(write, Add) and type(write.amount) is not int:
                raise ConfigurationError(f"the amount to add to {key} must be an integer")
        if len(group) > 1:
            keys = {write.key for write in group}
            if len(keys) < len(group) or len({key.shard for key in keys}) > 1:
                raise ConfigurationError(
                    f"the group that writes {group[0].key} must name each key once, and its keys "
                    "must share a partition; give them one, or split the group"
                )


def check_scan(partition: str, limit: int) -> None:
    if not partition or limit < 1:
        raise ConfigurationError("scan needs a partition, and a limit of at least 1")
