"""The interface of a state store: small, batched, and the same on every server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct


class Key(NamedTuple):
    collection: str
    name: str


class Record(Struct, frozen=True):
    value: bytes


class Put(Struct, frozen=True):
    key: Key
    value: bytes
    ttl: float


class Delete(Struct, frozen=True):
    key: Key


class StateStore(ABC):
    @abstractmethod
    def get(self, keys: Sequence[Key]) -> list[Record | None]: ...

    @abstractmethod
    def commit(self, groups: Sequence[Sequence[Put | Delete]]) -> object: ...
