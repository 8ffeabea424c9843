"""A message's `ttl` in its envelope, for brokers that cannot expire messages themselves.

It is the extension `expires_at`, in Unix milliseconds.
"""

import math
from collections.abc import Mapping
from typing import Any

from babelqueue.envelope.extensions import PATH, extensions_of, with_extensions
from babelqueue.envelope.members import join, split
from babelqueue.envelope.reading import Envelope


def with_expiry(meta: Mapping[str, Any], ttl: float) -> dict[str, Any]:
    """A copy of a new envelope's `meta` that expires `ttl` seconds after its `created_at`."""
    # One more, because `created_at` was rounded down.
    return with_extensions(meta, expires_at=meta["created_at"] + math.ceil(ttl * 1000) + 1)


def expiry_of(meta: Mapping[str, Any]) -> int | None:
    """In Unix milliseconds. A member of another type counts as absent."""
    value = extensions_of(meta).get("expires_at")
    return value if type(value) is int else None


def seconds_late(envelope: Envelope, now: float) -> float | None:
    """How long ago it expired; None if it has not. A dead letter never does."""
    expires_at = expiry_of(envelope.meta)
    if expires_at is None or expires_at > now * 1000 or envelope.as_dict().get("dead_letter"):
        return None
    return now - max(expires_at, 0) / 1000


def without_expiry(written_meta: str) -> str:
    """The JSON of a `meta` that has an expiry, without it. Other members keep their bytes."""
    return _without(written_meta, (*PATH, "expires_at"))


def _without(written: str, path: tuple[str, ...]) -> str:
    members = {member.name: member for member in split(written)}
    name, rest = path[0], path[1:]
    members[name].written_value = _without(members[name].written_value, rest) if rest else "{}"
    if members[name].written_value == "{}":
        del members[name]
    return join(members.values())
