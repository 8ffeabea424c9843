"""The app's state store, with what all the job features need around it."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from babelqueue.state.base import Key, Record, StateStore, Write
from babelqueue.state.codec import Codec, version_of

__all__ = ["Codec", "Entry", "JobStore", "Stored", "version_of"]

T = TypeVar("T")

_CLOCK_TRUSTED_FOR = 10.0


class Stored(Protocol):
    """Something that has one record, and remembers it as it was last seen."""

    record: Record | None

    @property
    def key(self) -> Key: ...


S = TypeVar("S", bound=Stored)


class Entry(msgspec.Struct, Generic[T], gc=False):
    """A `Stored` for any value."""

    key: Key
    value: T
    record: Record | None = None


class JobStore:
    def __init__(self, state: StateStore, keep: float, cipher: Any) -> None:
        self.state = state
        self.keep = keep
        """Seconds for which the record of something that has ended stays."""
        self.cipher = cipher
        """Set in an app that encrypts fields."""
        self._offset = 0.0
        self._offset_until = 0.0

    def now(self) -> float:
        """The store's time, which needs a round trip only every few seconds."""
        if time.monotonic() >= self._offset_until:
            for _ in range(1 if self._offset_until else 3):
                asked_at, theirs, answered_at = time.monotonic(), self.state.now(), time.monotonic()
                # The store read its clock during the call, which bounds the offset on both sides.
                self._offset = min(max(self._offset, theirs - answered_at), theirs - asked_at)
            self._offset_until = time.monotonic() + _CLOCK_TRUSTED_FOR
        return time.monotonic() + self._offset

    def read(self, items: Sequence[Stored]) -> None:
        for item, record in zip(items, self.state.get([each.key for each in items]), strict=True):
            item.record = record

    def update(
        self, items: Sequence[S], decide: Callable[[S], Write | None], *, durable: bool
    ) -> None:
        """Apply each item's write, and decide again for those whose records had changed.

        `decide` must make its write conditional on `version_of(item.record)`.
        """
        while writes := [(item, write) for item in items if (write := decide(item))]:
            outcomes = self.state.commit([(write,) for _, write in writes], durable=durable)
            conflicts = []
            for (item, _), outcome in zip(writes, outcomes, strict=True):
                item.record = outcome.records[0]
                if not outcome.applied:
                    conflicts.append(item)
            items = conflicts
