"""Python's values as the tables hold them."""

import math
from collections.abc import Mapping

from babelqueue.transports.sql.columns import encode_headers

MICROSECONDS = 1_000_000


def microseconds(seconds: float) -> int:
    return math.ceil(seconds * MICROSECONDS)


def header_bytes(headers: Mapping[str, str]) -> bytes | None:
    return written.encode() if (written := encode_headers(headers)) else None
