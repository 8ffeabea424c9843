"""Pages along the index that consumers use, so that a deep page is one seek."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from babelqueue.core.batching import batches
from babelqueue.core.messages import Delivery, Duplicates, Outgoing
from babelqueue.exceptions import MessageNotFoundError
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.browser import (
    PAGE_SIZE,
    Browser,
    Int64,
    Message,
    Page,
    QueueNames,
    bad_ref,
    parse_ref,
)
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.storage import Storage

Part = Literal["READY", "DELAYED", "BEHIND", "LEASED", "EXPIRED", "FINISHED", "LATE"]
"""A stored state, or LATE: past its time to live, but not yet marked as expired."""
Due = bool | None
"""Whether to read only the rows that are due, or only those that are not. None reads both."""

_PARTS: dict[str, dict[Part, Due]] = {
    "ready": {"READY": None, "DELAYED": True, "BEHIND": True},
    "delayed": {"DELAYED": False, "BEHIND": False},
    "in_flight": {"LEASED": None},
    "expired": {"EXPIRED": None, "LATE": None},
    "finished": {"FINISHED": None},
}


class Place(NamedTuple):
    """What a ref holds. `rank` and `turn` order a part; `seq` and `enqueued_at` name the row."""

    part: Part
    rank: Int64 | float
    turn: Int64
    seq: Int64
    enqueued_at: Int64 | float


class Row(NamedTuple):
    """What a browser selects. `time` is when a delay or lease ends, or when the message expired."""

    rank: float
    turn: int
    seq: int
    enqueued_at: float
    stored_state: int
    state: str
    time: float
    expires_at: float | None
    priority: int
    last_error: str | bytes | None
    holder: str | None
    key: bytes | None
    own_id: Any
    dedupe_key: Any
    headers: str | bytes | None
    body: bytes


class SqlBrowser(Browser):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def queues(self, seconds: float = math.inf) -> QueueNames:
        return QueueNames(self._storage.queues())

    def page(self, queue: str, state: str, after: str | None, limit: int) -> Page:
        parts = list(_PARTS[state].items())
        place = None if after is None else parse_ref(after, Place)
        if after is not None and place and place.part not in _PARTS[state]:
            raise bad_ref(after)
        for part, due in parts[list(_PARTS[state]).index(place.part) if place else 0 :]:
            if rows := self._rows(queue, part, due, place, limit):
                found = [_message(queue, row, _ref(part, row)) for row in rows]
                # Late rows are dropped here, since a query could have to skip a million of them.
                return Page([each for each in found if each.state == state], found[-1].ref)
            place = None
        return Page([], None)

    def get(self, queue: str, ref: str) -> Message | None:
        row = self._row(queue, parse_ref(ref, Place))
        return _message(queue, row, ref) if row else None

    def delete(self, queue: str, ref: str) -> bool:
        row = self._row(queue, parse_ref(ref, Place))
        return row is not None and self._delete(queue, row)

    def end_delay(self, queue: str, ref: str) -> bool:
        row = self._row(queue, parse_ref(ref, Place))
        return row is not None and row.state == "delayed" and self._end_delay(queue, row)

    def scan_of(self, queue: str, refs: Sequence[str]) -> Scan:
        places = {place.seq: place for place in (parse_ref(ref, Place) for ref in refs)}
        rows = (self._row(queue, place) for place in places.values())
        deliveries = (
            Delivery(row.body, self._receipt(row), decode_headers(row.headers), row.key)
            for row in rows
            if row and row.state == "ready"
        )
        return _ScanOf(self._scan(queue), deliveries)

    def find(self, queue: str, id: str) -> Message | None:
        try:
            row = self._row_by_seq(queue, self._storage.inspect(queue, id).position)
        except MessageNotFoundError:
            return None
        return _message(queue, row, _ref(self._part_of(row), row)) if row else None

    def _row(self, queue: str, place: Place) -> Row | None:
        row = self._row_by_seq(queue, place.seq)
        # SQLite can give a deleted row's `seq` to a new one.
        return row if row and row.enqueued_at == place.enqueued_at else None

    @abstractmethod
    def _rows(self, queue: str, part: Part, due: Due, after: Place | None, limit: int) -> list[Row]:
        """The next rows of a part, up to about `BATCH_BYTES`."""

    @abstractmethod
    def _row_by_seq(self, queue: str, seq: int) -> Row | None: ...

    @abstractmethod
    def _part_of(self, row: Row) -> Part: ...

    @abstractmethod
    def _scan(self, queue: str) -> Scan:
        """Used only to remove and forward."""

    @abstractmethod
    def _receipt(self, row: Row) -> Sequence[object]:
        """The receipt that this database's scan would give the row."""

    @abstractmethod
    def _delete(self, queue: str, row: Row) -> bool: ...

    @abstractmethod
    def _end_delay(self, queue: str, row: Row) -> bool: ...


class _ScanOf(Scan):
    def __init__(self, scan: Scan, deliveries: Iterator[Delivery]) -> None:
        self._scan = scan
        self._deliveries = deliveries

    def __iter__(self) -> Iterator[list[Delivery]]:
        return batches(self._deliveries, lambda delivery: len(delivery.body), PAGE_SIZE)

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        self._scan.remove(deliveries)

    def forward(
        self, copies: Mapping[Delivery, Outgoing], transport: Destination
    ) -> Duplicates | None:
        return self._scan.forward(copies, transport)


def _ref(part: Part, row: Row) -> str:
    return f"{part}~{row.rank}~{row.turn}~{row.seq}~{row.enqueued_at}"


def _message(queue: str, row: Row, ref: str) -> Message:
    state, time, error = row.state, int(row.time * 1000), row.last_error
    expires_at = None if row.expires_at is None else int(row.expires_at * 1000)
    return Message(
        queue,
        state,
        row.body,
        decode_headers(row.headers),
        ref,
        row.priority,
        error.decode() if isinstance(error, bytes) else error,
        row.holder,
        due_at=time if state == "delayed" else None,
        expires_at=time if state == "expired" and expires_at is None else expires_at,
        leased_until=time if state == "in_flight" else None,
    )
