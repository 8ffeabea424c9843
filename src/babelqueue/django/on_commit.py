"""Holds publishes back until Django's transactions commit, and then sends them in batches."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, cast

from asgiref.sync import AsyncToSync, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.exceptions import DuplicateIdError
from babelqueue.publishing.publisher import Publisher
from babelqueue.publishing.stream import BATCH_ITEMS
from babelqueue.transports.base import BATCH_BYTES
from babelqueue.transports.messages import Outgoing

log = logging.getLogger("babelqueue.django")


def _open_transactions() -> list[BaseDatabaseWrapper]:
    """This thread's connections that are inside `atomic()`."""
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


async def is_called_from_a_transaction() -> bool:
    """Under `async_to_sync`, one may be open in the thread that waits for this coroutine."""
    if getattr(AsyncToSync.executors, "current", None) is None:
        return False  # Asking would queue behind other code, or wait for this very thread.
    try:
        return bool(await sync_to_async(_open_transactions)())
    except RuntimeError:  # That thread has stopped waiting, or is this one.
        return False


def postpone_until_commit(publisher: Publisher, messages: Sequence[Outgoing]) -> bool:
    """Send once every open transaction has committed. False if none is open."""
    if not (uncommitted := _open_transactions()):
        return False
    send = _Send(publisher, messages, len(uncommitted))
    if len(uncommitted) == 1 and (previous := _previous_send(uncommitted[0], publisher)):
        previous.following = send
    for connection in uncommitted:
        connection.on_commit(send)
    return True


class _Send:
    """An `on_commit` callback. Each publish has its own, which a savepoint may roll back."""

    def __init__(self, publisher: Publisher, messages: Sequence[Outgoing], commits: int) -> None:
        self.publisher = publisher
        self.commits_left = commits
        self.following: _Send | None = None
        """The callback that is sure to run next, and so can send for both."""
        self._messages = messages
        self._publishes: list[Sequence[Outgoing]] = []

    def __call__(self) -> None:
        self.commits_left -= 1
        if self.commits_left:
            return
        self._publishes.append(self._messages)
        if self.following:
            self.following._publishes = self._publishes
            return
        for batch in _batches(self._publishes):
            try:
                self.publisher.send_now(batch)
            except DuplicateIdError as error:
                # Raising would make Django drop the later callbacks, and their messages.
                log.error("a message was not published at the commit: %s", error)


def _batches(publishes: list[Sequence[Outgoing]]) -> Iterator[Sequence[Outgoing]]:
    batch: list[Outgoing] = []
    size = 0
    for messages in publishes:
        # A placement may be refused, and would take its whole batch with it.
        goes_alone = any(message.placement for message in messages)
        if batch and (goes_alone or len(batch) >= BATCH_ITEMS or size >= BATCH_BYTES):
            yield batch
            batch, size = [], 0
        if goes_alone:
            yield messages
        else:
            batch += messages
            size += sum(len(message.body) for message in messages)
    if batch:
        yield batch


def _previous_send(connection: Any, publisher: Publisher) -> _Send | None:
    """The latest callback, if it is ours and no rollback can spare it but drop the next one."""
    for savepoints, callback, _ in connection.run_on_commit[-1:]:
        is_ours = isinstance(callback, _Send) and callback.publisher is publisher
        # Otherwise it waits for another database too, or a test has run it already.
        is_due = is_ours and callback.commits_left == 1
        if is_due and savepoints.issuperset(connection.savepoint_ids):
            return cast(_Send, callback)
    return None
