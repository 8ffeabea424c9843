"""Commits publishes. Threads that publish together share a commit, and so one wait for the disk."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection

from babelqueue.backends.sqlite.database import Database
from babelqueue.core.backpressure import timeout_for_room
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing, duplicates_among
from babelqueue.exceptions import BabelQueueError, QueueFull


class _Follower:
    def __init__(self, messages: Sequence[Outgoing]) -> None:
        self.messages = messages
        self.committed = False
        self.duplicates = NO_DUPLICATES
        self.turn = threading.Lock()
        self.turn.acquire()


class Committer:
    def __init__(
        self, database: Database, insert: Callable[[Sequence[Outgoing], Connection], Duplicates]
    ) -> None:
        self._database = database
        self._insert = insert
        self._reset()
        reset_after_fork(self._reset)

    def commit(self, messages: Sequence[Outgoing]) -> Duplicates:
        """All or none."""
        database, started = self._database, time.monotonic()
        while True:
            writes = database.writes
            try:
                if database.path:
                    return self._commit_together(messages, time.monotonic())
                return self._write(messages, started)
            except QueueFull:
                remaining = started + timeout_for_room(messages) - time.monotonic()
                if remaining <= 0:
                    raise
            database.wait_for_write(writes, min(remaining, 0.2))

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._followers: list[_Follower] = []
        self._has_leader = False

    def _commit_together(self, messages: Sequence[Outgoing], since: float) -> Duplicates:
        with self._lock:
            me = _Follower(messages) if self._has_leader else None
            if me:
                self._followers.append(me)
            self._has_leader = True
        if me and self._is_committed_by_another(me):
            return me.duplicates
        with self._lock:
            group, self._followers = self._followers, []
        try:
            if group:
                # The error may be anybody's. Each then tries alone, and gets an outcome of its own.
                with suppress(BabelQueueError):
                    joined = [*messages, *(m for each in group for m in each.messages)]
                    duplicates, start = self._write(joined, since), len(messages)
                    for follower in group:
                        count = len(follower.messages)
                        follower.duplicates = duplicates_among(duplicates, start, count)
                        start += count
                        follower.committed = True
                        follower.turn.release()
                    group = []
                    return duplicates_among(duplicates, 0, len(messages))
            return self._write(messages, since)
        finally:
            with self._lock:
                self._followers[:0] = group
            self._pass_the_lead()

    def _is_committed_by_another(self, me: _Follower) -> bool:
        try:
            me.turn.acquire()
        except BaseException:  # Ctrl-C: the lead must not pass to a thread that has left.
            threading.Thread(target=self._wait_in_place_of, args=[me], daemon=True).start()
            raise
        return me.committed

    def _wait_in_place_of(self, me: _Follower) -> None:
        if not self._is_committed_by_another(me):
            self._pass_the_lead()

    def _pass_the_lead(self) -> None:
        with self._lock:
            if self._followers:
                self._followers.pop(0).turn.release()
            else:
                self._has_leader = False

    def _write(self, messages: Sequence[Outgoing], since: float) -> Duplicates:
        if len(messages) == 1 and messages[0].key is None and not messages[0].options:
            return self._database.run(partial(self._insert, messages), writes=True, since=since)
        return self._database.write(partial(self._insert, messages), since=since)
