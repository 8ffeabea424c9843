"""Holds publishes back until Django's transactions commit, and then sends them in batches."""

from collections.abc import Sequence
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.publishing.publisher import Publisher
from babelqueue.publishing.stream import BATCH_ITEMS
from babelqueue.transports.base import BATCH_BYTES
from babelqueue.transports.messages import Outgoing


def open_transactions() -> list[BaseDatabaseWrapper]:
    """This thread's connections that are inside `atomic()`."""
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


def postpone_until_commit(publisher: Publisher, messages: Sequence[Outgoing]) -> bool:
    """Send once every open transaction has committed. False if none is open."""
    if not (uncommitted := open_transactions()):
        return False
    send = _Send(publisher, messages, len(uncommitted))
    if len(uncommitted) == 1 and (previous := _previous_send(uncommitted[0])):
        previous.offer_to(send)
    for connection in uncommitted:
        connection.on_commit(send)
    return True


class _Send:
    """An `on_commit` callback. Each publish has its own, which a savepoint may roll back."""

    def __init__(self, publisher: Publisher, messages: Sequence[Outgoing], commits: int) -> None:
        self._publisher = publisher
        self._messages = messages
        self._commits_left = commits
        self._count = len(messages)
        self._bytes = sum(len(message.body) for message in messages)
        # A placement may fail, as a repeated id does, and would take its whole batch with it.
        self._can_share = commits == 1 and not messages[0].placement
        self._batch: list[Outgoing] = []
        self._next: _Send | None = None

    def offer_to(self, following: "_Send") -> None:
        """Leave the sending to the callback that runs next, if the batch has room."""
        count, size = self._count + following._count, self._bytes + following._bytes
        fits = count <= BATCH_ITEMS and size <= BATCH_BYTES
        is_same_app = self._publisher is following._publisher
        is_waiting = self._commits_left > 0  # A test may have run the callback already.
        if fits and is_same_app and is_waiting and self._can_share and following._can_share:
            self._next, following._count, following._bytes = following, count, size

    def __call__(self) -> None:
        self._commits_left -= 1
        if self._commits_left:
            return
        self._batch += self._messages
        if self._next:
            self._next._batch = self._batch
        else:
            self._publisher.send_now(self._batch)


def _previous_send(connection: Any) -> _Send | None:
    """The latest callback, if it is ours and no rollback can spare it but drop the next one."""
    for savepoints, callback, _ in connection.run_on_commit[-1:]:
        if isinstance(callback, _Send) and savepoints.issuperset(connection.savepoint_ids):
            return callback
    return None
