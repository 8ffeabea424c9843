"""Array parameters, several times faster than psycopg makes them."""

import struct
from collections.abc import Iterable, Sequence

_HEADER = struct.Struct(">5i")
_BYTEA_OID = 17
_length = struct.Struct(">i").pack


def bytea_array(items: Sequence[bytes]) -> bytes:
    """In binary format."""
    parts = [_HEADER.pack(1, 0, _BYTEA_OID, len(items), 1)] * (2 * len(items) + 1)
    parts[1::2] = map(_length, map(len, items))
    parts[2::2] = items
    return b"".join(parts)


def integers(values: Iterable[int]) -> str:
    return f"{{{','.join(map(str, values))}}}"
