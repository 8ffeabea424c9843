"""The values of records."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from babelqueue.state.base import ABSENT, Record

T = TypeVar("T")


class Codec(Generic[T]):
    """Records are MessagePack. One that cannot be read counts as missing."""

    def __init__(self, kind: type[T]) -> None:
        self.encode: Callable[[T], bytes] = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def decode(self, record: Record | None) -> T | None:
        try:
            return self._decode(record.value) if record else None
        except msgspec.DecodeError:
            return None


def version_of(record: Record | None) -> bytes:
    return record.version if record else ABSENT
