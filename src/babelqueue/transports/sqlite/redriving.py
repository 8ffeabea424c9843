"""Keeps a dead letter's priority, own id and dedupe key, and gives them back in a redrive.

A dead letter must not conflict with another, and both names have unique indexes. So it holds each
as a blob that starts with its `seq`, which equals no text and no other row's value.
"""

import re
from collections.abc import Mapping
from sqlite3 import Connection

from babelqueue.core.messages import Delivery, Outgoing
from babelqueue.transports.sql.columns import to_json
from babelqueue.transports.sql.redriving import with_options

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
        restored.append(with_options(copy, priority, own_id, _name(dedupe_key)))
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
