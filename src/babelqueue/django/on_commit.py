"""Saves publishes in Django's transaction, and sends them once it commits."""

import re
import time
from collections.abc import Sequence
from typing import Any

from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.core.messages import Outgoing
from babelqueue.django.committed import Saved, send_saved
from babelqueue.django.pending import PendingStore
from babelqueue.publishing.publisher import Publisher

_READ_ONLY = re.compile("read.?only", re.IGNORECASE)


def open_transactions() -> list[BaseDatabaseWrapper]:
    """This thread's connections that are inside `atomic()`."""
    found = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
    if len(found) < 2:
        return found
    # A TestCase wraps every database, and captures the callbacks of only one.
    real = [each for each in found if not _is_only_in_a_test(each)]
    return real or [min(found, key=lambda each: each.alias != DEFAULT_DB_ALIAS)]


def postpone_until_commit(publisher: Publisher, messages: Sequence[Outgoing]) -> bool:
    """Send once every open transaction has committed. False if none is open."""
    if not (uncommitted := open_transactions()):
        return False
    send = _Send(publisher, messages)
    if len(uncommitted) == 1:
        send.save_in(uncommitted[0])
        send.follow(uncommitted[0])
        uncommitted[0].on_commit(send)
        return True
    for connection in uncommitted:
        # Checked now, because an error after the first commit would leave the work half done.
        _store_for(connection).require_table()
    for connection in uncommitted:
        send.awaited[connection] = len(connection.run_on_commit)
        connection.on_commit(send)
    return True


class _Send:
    """An `on_commit` callback. Each publish has its own, which a savepoint may roll back.

    With transactions on several databases, the rows are saved in the last that is left open, once
    the others have committed. So they exist only if all commit.
    """

    def __init__(self, publisher: Publisher, messages: Sequence[Outgoing]) -> None:
        self.awaited: dict[Any, int] = {}
        """With several databases: each uncommitted one, and our position among its callbacks."""
        self._publisher = publisher
        self._messages = messages
        self._store: PendingStore | None = None
        self._saved: list[Saved] = []
        self._following: _Send | None = None
        """A callback that is sure to run after this one, and sends the rows of both together."""

    def save_in(self, connection: BaseDatabaseWrapper) -> None:
        self._store = _store_for(connection)
        if self._store.alias == connection.alias:
            try:
                with transaction.atomic(connection.alias):
                    return self._save(self._store)
            except DatabaseError as error:
                if _READ_ONLY.search(str(error)):
                    self._store = PendingStore()
                # SQLite cannot wait for the write lock in a transaction that has already read.
                elif "database is locked" not in str(error):
                    raise
        # The rows can be saved only after the commit, which is too late for this error.
        return self._store.require_table()

    def follow(self, connection: Any) -> None:
        """Send the previous callback's rows too, unless a rollback could drop only this one."""
        for savepoints, latest, _ in connection.run_on_commit[-1:]:
            is_ours = isinstance(latest, _Send) and latest._publisher is self._publisher
            # It has no rows if it waits for another database too, or a test has run it already.
            is_due = is_ours and latest._saved and self._saved
            if is_due and savepoints.issuperset(connection.savepoint_ids):
                latest._following = self

    def __call__(self) -> None:
        if self.awaited:
            self._count_a_commit()
        elif store := self._store:
            if not self._saved:
                self._save(store)
            saved, self._saved, self._store = self._saved, [], None
            if self._following:
                saved += self._following._saved
                self._following._saved = saved
            else:
                send_saved(self._publisher, store, saved)

    def _save(self, store: PendingStore) -> None:
        now = time.time()
        self._saved = [Saved(store.add(self._messages), self._messages, now)]

    def _count_a_commit(self) -> None:
        ended = [each for each, at in self.awaited.items() if not self._is_waiting(each, at)]
        if len(ended) != 1:  # More than the one that has just committed: another rolled back.
            return
        del self.awaited[ended[0]]
        if len(self.awaited) == 1:
            last, _ = self.awaited.popitem()
            if not last.needs_rollback:
                self.save_in(last)

    def _is_waiting(self, connection: Any, position: int) -> bool:
        return any(entry[1] is self for entry in connection.run_on_commit[position : position + 1])


def _store_for(connection: BaseDatabaseWrapper) -> PendingStore:
    """The store in this database, or in the one to which the routers send its table."""
    store = PendingStore(connection.alias)
    return store if store.belongs_here() else PendingStore()


def _is_only_in_a_test(connection: Any) -> bool:
    return all(block._from_testcase for block in connection.atomic_blocks)
