"""The values of records."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from babelqueue.state.base import Record

log = logging.getLogger("babelqueue.state")

T = TypeVar("T")


class Codec(Generic[T]):
    """Records are MessagePack. One that cannot be read counts as missing."""

    def __init__(self, kind: type[T]) -> None:
        self.encode: Callable[[T], bytes] = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def decode(self, record: Record | None) -> T | None:
        try:
            return self._decode(record.value) if record else None
        except msgspec.DecodeError as error:
            log.error("a stored record cannot be read, and counts as missing: %s", error)
            return None
