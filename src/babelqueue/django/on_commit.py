"""Saves publishes in Django's transaction, and sends them once it commits."""

import re
import time
from collections.abc import Sequence
from typing import Any

from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing
from babelqueue.django.committed import Saved, send_saved
from babelqueue.django.pending import PendingStore
from babelqueue.exceptions import TransportError
from babelqueue.outbox.writer import insert
from babelqueue.publishing.connections import Connection
from babelqueue.publishing.publisher import Publisher, RolledBack
from babelqueue.transports.direct import ReadOnlyError

_READ_ONLY = re.compile("read.?only", re.IGNORECASE)
_LOCKED = "database is locked"


def open_transactions() -> list[BaseDatabaseWrapper]:
    """This thread's connections that are inside `atomic()`."""
    found = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
    if len(found) < 2:
        return found
    # A TestCase wraps every database, and captures the callbacks of only one.
    real = [each for each in found if not _is_only_in_a_test(each)]
    return real or [min(found, key=lambda each: each.alias != DEFAULT_DB_ALIAS)]


def is_inside_atomic() -> bool:
    """Not counting the blocks that a `TestCase` opens."""
    return not all(map(_is_only_in_a_test, open_transactions()))


def postpone_until_commit(publisher: Publisher, messages: Sequence[Outgoing]) -> Duplicates | None:
    """Send once every open transaction has committed. None if none is open."""
    if not (uncommitted := open_transactions()):
        return None
    if len(uncommitted) == 1:
        return send_on_commit(publisher, messages, uncommitted[0])
    send = _Send(publisher, messages)
    for connection in uncommitted:
        # Checked now, because an error after the first commit would leave the work half done.
        _store_for(connection).require_table()
    for connection in uncommitted:
        send.awaited[connection] = len(connection.run_on_commit)
        connection.on_commit(send)
    return NO_DUPLICATES


def send_on_commit(
    publisher: Publisher, messages: Sequence[Outgoing], connection: BaseDatabaseWrapper
) -> Duplicates:
    """Write the messages in this `atomic()` block: to their queue, or else as pending rows."""
    try:
        duplicates = insert_directly(publisher, messages, connection)
    except (DatabaseError, ReadOnlyError, TransportError) as error:
        # A pending row can wait out these, and workers relay it from any database.
        if isinstance(error, DatabaseError) and _LOCKED not in str(error):
            raise
        duplicates = None
    if duplicates is not None:
        connection.on_commit(lambda: publisher.announce(messages, duplicates))
        return duplicates
    send = _Send(publisher, messages)
    send.save_in(connection)
    send.follow(connection)
    connection.on_commit(send)
    return NO_DUPLICATES


def insert_directly(
    publisher: Publisher, messages: Sequence[Outgoing], connection: BaseDatabaseWrapper
) -> Duplicates | None:
    """None if this is not the broker's own database."""
    direct = publisher.transport.direct
    if not direct or direct.dialect != connection.vendor:
        return None
    return Connection(connection).run(lambda dialect: insert(publisher, messages, dialect))


def watch_for_rollback() -> RolledBack | None:
    """For `app.transaction()`, which must drop what was published in a block that rolled back."""
    watches = [
        _Watch(each) if each.commit_on_exit else _SavepointWatch(each)
        for each in open_transactions()
    ]
    return (lambda: any(each.has_rolled_back() for each in watches)) if watches else None


class _Watch:
    """An `on_commit` callback. Django reports no rollback, but it forgets the callbacks of one."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._has_committed = False
        # Rollbacks remove callbacks only from the end, so one that is kept keeps its position.
        self._position = len(connection.run_on_commit)
        connection.on_commit(self)

    def __call__(self) -> None:
        self._has_committed = True

    def has_rolled_back(self) -> bool:
        return not self._has_committed and not _is_waiting(self, self._connection, self._position)


class _SavepointWatch(set[str]):
    """As `_Watch`, in a transaction that was begun with `set_autocommit(False)`.

    There, `commit()` leaves the callbacks and a later `rollback()` forgets them, which says nothing
    about our block. So this is a callback's set of savepoints, in which Django looks for each
    savepoint that it rolls back to.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection.savepoint_ids)
        self._is_undone = False
        connection.run_on_commit.append((self, lambda: None, False))

    def __contains__(self, savepoint: object) -> bool:
        self._is_undone |= (is_ours := super().__contains__(savepoint))
        return is_ours

    def has_rolled_back(self) -> bool:
        return self._is_undone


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
                elif _LOCKED not in str(error):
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
        ended = [each for each, at in self.awaited.items() if not _is_waiting(self, each, at)]
        if len(ended) != 1:  # More than the one that has just committed: another rolled back.
            return
        del self.awaited[ended[0]]
        if len(self.awaited) == 1:
            last, _ = self.awaited.popitem()
            if not last.needs_rollback:
                self.save_in(last)


def _is_waiting(callback: object, connection: Any, position: int) -> bool:
    return any(entry[1] is callback for entry in connection.run_on_commit[position : position + 1])


def _store_for(connection: BaseDatabaseWrapper) -> PendingStore:
    """The store in this database, or in the one to which the routers send its table."""
    store = PendingStore(connection.alias)
    return store if store.belongs_here() else PendingStore()


def _is_only_in_a_test(connection: Any) -> bool:
    return all(block._from_testcase for block in connection.atomic_blocks)
