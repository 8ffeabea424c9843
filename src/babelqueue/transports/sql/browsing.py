"""The arguments and results of `Storage`."""

from collections.abc import Sequence
from typing import Any

from babelqueue.core.validation import check_choice, check_count
from babelqueue.envelope.summary import summarize
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.storage import STATES, StoredMessage


def check_page(state: str | None, limit: int) -> None:
    if state is not None:
        check_choice("state", state, STATES)
    check_count("limit", limit)


def stored_message(row: Sequence[Any]) -> StoredMessage:
    """`time` is when a delay or a lease ends, or when the message expired."""
    seq, queue, state, time, priority, error, enqueued, expires, died, holder, headers, body = row
    summary = summarize(body)
    return StoredMessage(
        position=seq,
        id=summary.id,
        urn=summary.urn,
        queue=queue,
        state=state,
        attempts=summary.attempts or 0,
        priority=priority,
        last_error=error.decode() if isinstance(error, bytes) else error,
        enqueued_at=enqueued,
        due_at=time if state == "delayed" else None,
        expires_at=time if state == "expired" and expires is None else expires,
        died_at=died,
        leased_until=time if state == "in_flight" else None,
        holder=holder,
        headers=dict(decode_headers(headers)),
        body=body,
    )
