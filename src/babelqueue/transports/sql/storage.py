"""The arguments and results of `Storage`."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from babelqueue.core.validation import check_choice, check_count
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import seconds
from babelqueue.transports.browser import STATES
from babelqueue.transports.sql.columns import decode_headers
from babelqueue.transports.storage import KEEP_EXPIRED, Maintenance, Storage, StoredMessage


class Retention(NamedTuple):
    """Seconds for which each kind is kept. None is for ever."""

    expired: float | None
    dead: float | None
    retries: float | None


class SqlStorage(Storage):
    def maintain(
        self,
        *,
        keep_expired: float | timedelta = KEEP_EXPIRED,
        keep_dead: float | timedelta | None = None,
        keep_retries: float | timedelta | None = None,
        dry_run: bool = False,
    ) -> Maintenance:
        retention = Retention(
            _seconds("keep_expired", keep_expired),
            _seconds("keep_dead", keep_dead),
            _seconds("keep_retries", keep_retries),
        )
        return self._maintain(retention, dry_run)

    @abstractmethod
    def _maintain(self, retention: Retention, dry_run: bool) -> Maintenance:
        """In short transactions, so that workers carry on meanwhile."""


def _seconds(name: str, keep: float | timedelta | None) -> float | None:
    return None if keep is None else seconds(name, keep)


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
