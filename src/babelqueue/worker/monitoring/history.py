"""Adds one worker's counts to the records that all workers share."""

import heapq
import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from babelqueue.state.base import Group, Key, Put, Record, StateStore, version_of
from babelqueue.worker.monitoring.records import (
    COUNTS,
    OTHER_URNS,
    SPANS,
    CountsRecord,
    Totals,
)

MAX_URNS = 100
"""In one record. Beyond that, the least busy are added up as `OTHER_URNS`."""
_WRITES_REMEMBERED = 16
_TRIES = 10
"""Counts that lose this many races for their record wait for the next heartbeat."""


class _Unwritten(Struct):
    expires_at: float
    by_urn: dict[str, Totals] = {}


class HistoryWriter:
    """While the store is away, counts wait here for as long as their records would be kept."""

    def __init__(self) -> None:
        self._waiting: dict[Key, _Unwritten] = {}
        self._sending: dict[Key, _Unwritten] = {}
        """These never change, since the store may have applied them without saying so."""
        self._write_id = 0

    def add(self, queue: str, by_urn: Mapping[str, Totals], now: float) -> None:
        for span in SPANS.values() if by_urn else ():
            start = span.start_of(now)
            for key in span.key(queue, start), span.key(None, start):
                _merge(self._waiting.setdefault(key, _Unwritten(start + span.keep)).by_urn, by_urn)

    def forget_expired(self, now: float) -> None:
        self._waiting, self._sending = (
            {key: each for key, each in unwritten.items() if each.expires_at > now}
            for unwritten in (self._waiting, self._sending)
        )

    def write(self, store: StateStore, now: float, along_with: Sequence[Group]) -> None:
        """`along_with` shares the commit, so that a heartbeat is usually one write."""
        self.forget_expired(now)
        if self._sending:
            self._send(store, now, ())
        if not self._sending:
            self._sending, self._waiting = self._waiting, {}
            self._write_id = int.from_bytes(os.urandom(4))
        self._send(store, now, along_with)

    def _send(self, store: StateStore, now: float, others: Sequence[Group]) -> None:
        found = dict(zip(self._sending, store.get(list(self._sending)), strict=True))
        for _ in range(_TRIES):
            puts = [put for key, record in found.items() if (put := self._put(key, record, now))]
            if not (puts or others):
                return
            outcomes = store.commit([*([put] for put in puts), *others], durable=False)
            found, others = {}, ()
            for put, outcome in zip(puts, outcomes, strict=False):
                if outcome.applied:
                    del self._sending[put.key]
                else:
                    found[put.key] = outcome.records[0]

    def _put(self, key: Key, record: Record | None, now: float) -> Put | None:
        counts, unwritten = COUNTS.decode(record) or CountsRecord(), self._sending[key]
        if self._write_id in counts.writes:
            del self._sending[key]
            return None
        _merge(counts.by_urn, unwritten.by_urn)
        counts.writes = [*counts.writes, self._write_id][-_WRITES_REMEMBERED:]
        return Put(key, COUNTS.encode(counts), unwritten.expires_at - now, version_of(record))


def _merge(into: dict[str, Totals], by_urn: Mapping[str, Totals]) -> None:
    for urn, totals in by_urn.items():
        into.setdefault(urn, Totals()).add(totals)
    if len(into) > MAX_URNS:
        other = into.pop(OTHER_URNS, Totals())
        for urn in heapq.nsmallest(len(into) + 1 - MAX_URNS, into, lambda urn: into[urn].runs):
            other.add(into.pop(urn))
        into[OTHER_URNS] = other
