"""What a store keeps for a finished message: its result as JSON, and then its scope.

The scope is written in base 4, with JSON's white space for digits. So the whole is still the result
to a worker of 0.1.0, which shares these records in a rolling deploy and decodes them as JSON.
"""

from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from itertools import product
from typing import Any

import msgspec
from msgspec import Struct

from babelqueue.core.context import current_call
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import DecryptError
from babelqueue.schema.cleartext import guards

_ENCRYPTED = b"#"
"""No JSON starts with it."""
_QUEUE_BYTES, _GENERATION_BYTES = 8, 4
_BLANKS_A_BYTE = 4
_AS_BLANKS = [bytes(blanks) for blanks in product(b" \t\r\n", repeat=_BLANKS_A_BYTE)]
_QUEUE_END = _QUEUE_BYTES * _BLANKS_A_BYTE
_SCOPE_SIZE = (_QUEUE_BYTES + _GENERATION_BYTES) * _BLANKS_A_BYTE


class Record(Struct, gc=False):
    result: bytes
    is_encrypted: bool = False
    scope: bytes = b""
    """For the record of an id: a hash of the first queue in which it finished, and a generation.

    The generation is part of that id's keys in other queues, so that `forget` voids those too.
    A record without a scope holds for every queue.
    """

    def key_in(self, queue: str | None, key: str) -> str | None:
        """The key for the same id in `queue`, unless this record speaks for that queue."""
        if not self.scope or queue is None or self.scope.startswith(_hash_of(queue)):
            return None
        return f"{key}@{queue}#{self.scope[_QUEUE_END:].hex()}"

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


def write_record(result: bytes, queue: str | None, holder: str) -> bytes:
    """`result` is JSON. It is encrypted if the app that is handling the message encrypts.

    `holder` is that of the claim, whose random start serves as the generation.
    """
    call, result = current_call.get(), result.rstrip()
    if call and call.encrypt and result != b"null":
        result = _ENCRYPTED + msgspec.json.encode(call.encrypt(result))
    if queue is None:
        return result
    return result + _hash_of(queue) + _generation_of(holder[: 2 * _GENERATION_BYTES])


def read_record(written: bytes) -> Record:
    result = written.rstrip()
    scope = written[len(result) :] if len(written) - len(result) == _SCOPE_SIZE else b""
    return Record(result.removeprefix(_ENCRYPTED), result.startswith(_ENCRYPTED), scope)


@lru_cache(maxsize=1024)
def _hash_of(queue: str) -> bytes:
    return _blanks(blake2b(well_formed(queue).encode(), digest_size=_QUEUE_BYTES).digest())


@lru_cache(maxsize=16)  # The holders of one batch start alike.
def _generation_of(hex_digits: str) -> bytes:
    return _blanks(bytes.fromhex(hex_digits))


def _blanks(value: bytes) -> bytes:
    return b"".join([_AS_BLANKS[byte] for byte in value])
