"""Keeps a dead letter's priority, own id and dedupe key, and gives them back in a redrive.

A dead letter must not conflict with another, and both names have unique indexes. So it holds each
as a blob that starts with its `seq`, which equals no text and no other row's value.
"""

import re
from collections.abc import Mapping
from sqlite3 import Connection

from msgspec.structs import replace

from babelqueue.core.messages import Delivery, EnqueueOptions, Outgoing
from babelqueue.transports.sqlite.inserting import to_json

SET_NAMES_ASIDE = ", ".join(
    f"{name} = iif(typeof({name}) = 'text', CAST(seq || ':' || {name} AS BLOB), {name})"
    for name in ("own_id", "dedupe_key")
)

_WITH_OPTIONS = """
    SELECT seq, enqueued_at, priority, own_id, dedupe_key FROM messages
    WHERE seq IN (SELECT value FROM json_each(?))
        AND (priority != 0 OR own_id IS NOT NULL OR dedupe_key IS NOT NULL)
"""
_HAS_ID = "SELECT 1 FROM messages WHERE queue = ? AND own_id = ?"
_GENERATED_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def with_original_options(
    copies: Mapping[Delivery, Outgoing], connection: Connection
) -> list[Outgoing]:
    """The copies of a scan's deliveries, with the options that their originals had."""
    rows = connection.execute(_WITH_OPTIONS, (to_json([each.receipt[1] for each in copies]),))
    stored = {(seq, enqueued_at): rest for seq, enqueued_at, *rest in rows}
    claimed: set[tuple[str, str | None]] = set()
    restored = []
    for delivery, copy in copies.items():
        priority, own_id, dedupe_key = stored.get(tuple(delivery.receipt[1:]), (0, None, None))
        own_id = _name(own_id) or _presumed_own_id(connection, copy, claimed)
        claimed.add((copy.queue, own_id))
        options = EnqueueOptions(
            priority=priority, own_id=own_id, dedupe_key=_name(dedupe_key), on_conflict="ignore"
        )
        has_options = priority or own_id or dedupe_key
        restored.append(replace(copy, options=options) if has_options else copy)
    return restored


def _name(stored: str | bytes | None) -> str | None:
    return stored.partition(b":")[2].decode() if isinstance(stored, bytes) else stored


def _presumed_own_id(
    connection: Connection, copy: Outgoing, claimed: set[tuple[str, str | None]]
) -> str | None:
    """Dead letters from earlier releases have their own id only in the body.

    Finished envelopes may share such an id, so it is taken only where it is free.
    """
    name = copy.queue, copy.summary.id
    if not name[1] or _GENERATED_ID.fullmatch(name[1]) or name in claimed:
        return None
    return None if connection.execute(_HAS_ID, name).fetchone() else name[1]
