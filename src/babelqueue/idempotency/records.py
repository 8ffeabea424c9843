"""What a store keeps for a finished message."""

import os
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from babelqueue.core.context import current_call
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import DecryptError
from babelqueue.schema.cleartext import guards

_MARK = b"#"
"""No JSON starts with it. A record without it is a bare result, which holds for every queue."""


class Record(Struct, array_like=True, gc=False):
    result: Raw
    is_encrypted: bool = False
    queue: str | None = None
    """For the record of an id: the first queue in which it finished."""
    generation: str = ""
    """Part of the keys of that id in other queues, so that `forget` voids those too."""

    def key_in(self, queue: str | None, key: str) -> str | None:
        """The key for the same id in `queue`, unless this record speaks for that queue."""
        if self.queue is None or queue is None or self.queue == well_formed(queue):
            return None
        return f"{key}@{queue}#{self.generation}"

    def value(self) -> Any:
        value = msgspec.json.decode(self.result)
        if not self.is_encrypted:
            return value
        for guard in list(guards.values()):
            with suppress(Exception):  # Another may have the key.
                return msgspec.json.decode(guard.decrypt(value))
        raise DecryptError(
            "the kept result is encrypted; read it in a process whose EncryptedFields has its key"
        )


def write_record(result: bytes, queue: str | None) -> bytes:
    """`result` is JSON. It is encrypted if the app that is handling the message encrypts."""
    call = current_call.get()
    record = Record(Raw(result))
    if call and call.encrypt and result != b"null":
        record = Record(Raw(msgspec.json.encode(call.encrypt(result))), is_encrypted=True)
    if queue is not None:
        record.queue, record.generation = well_formed(queue), os.urandom(4).hex()
    elif not record.is_encrypted:
        return result
    return _MARK + msgspec.json.encode(record)


def read_record(written: bytes) -> Record:
    if written.startswith(_MARK):
        return msgspec.json.decode(written[len(_MARK) :], type=Record)
    return Record(Raw(written))
