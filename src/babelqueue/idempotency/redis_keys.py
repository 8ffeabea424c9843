"""How idempotency records are laid out in Redis: a key for each, which holds only the value."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import redis

from babelqueue.backends.redis.connections import Connection, ConnectionPool, DirectConnection
from babelqueue.backends.redis.routing import Command, RoutedConnection
from babelqueue.core.batching import batches
from babelqueue.core.forks import reset_after_fork
from babelqueue.envelope.text import well_formed
from babelqueue.state.base import Group, Key, Outcome, Put, Record, Write
from babelqueue.state.redis import RedisState

# For each key: the expected value, the new one and its ttl. An empty value stands for no key.
# The reply has the position and the stored value of each write that was refused.
_SWAP = b"""local refused = {}
for i, key in ipairs(KEYS) do
  local expected, new, ttl = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  if expected ~= '' or new == '' or not redis.call('SET', key, new, 'PX', ttl, 'NX') then
    local old = redis.call('GET', key) or ''
    if old ~= expected then refused[#refused + 1] = {i - 1, old}
    elseif new == '' then redis.call('DEL', key)
    else redis.call('SET', key, new, 'PX', ttl) end
  end
end
return refused"""
_BATCH = 1000
_LARGEST_SENT_AHEAD = 512
"""Bytes of a value. A batch of these fits in a socket's buffers, so sending does not block."""


class RedisKeys(RedisState):
    """Only what `SharedStore` needs: reading one key, and groups of one conditional write.

    Every release shares these keys. They have no room for a version, so the value serves as one.
    That is enough, since each claim's value names a holder that is never used again.
    """

    _commands = "EVAL, GET, SET, PEXPIRE and DEL"
    _connection: DirectConnection | None
    """The one on which `send_ahead` is sending. If it has broken, it has no unread replies."""
    _awaited: list[Callable[[], None]]

    def __init__(self, pool: ConnectionPool, on_cluster: bool) -> None:
        super().__init__(pool, on_cluster)
        self._start_afresh()
        reset_after_fork(self._start_afresh)

    def send_ahead(self, put: Put, on_applied: Callable[[], None]) -> bool:
        """Send it without waiting for the reply, which `read_replies` reads. False if it cannot."""
        if len(put.value) > _LARGEST_SENT_AHEAD:
            return False
        ttl = math.ceil(put.ttl * 1000)
        command: Any = "EVAL", _SWAP, 1, self._name(put.key), put.if_version, put.value, ttl
        with self._sending, suppress(redis.RedisError):
            if self._connection and self._connection.unread_replies:
                self._connection.send_behind(command)
            elif self._connection or not self._start_sending(command):
                return False
            self._awaited.append(on_applied)
            return True
        return False

    def read_replies(self) -> None:
        """Of all that `send_ahead` has sent. A write that failed or was refused is not reported."""
        with self._reading:
            with self._sending:
                connection, awaited = self._connection, self._awaited
                self._connection, self._awaited = None, []
            if not connection:
                return
            with suppress(redis.RedisError):
                for on_applied in awaited if connection.unread_replies else ():
                    if not connection.receive():
                        on_applied()
            self._pool.give_back(connection)

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for writes in batches([write for (write,) in groups], _size, _BATCH):
            outcomes += self._using(self._swap, writes)
        return outcomes

    def _start_afresh(self) -> None:
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._connection, self._awaited = None, []

    def _start_sending(self, command: Command) -> bool:
        connection = self._pool.borrow()
        if isinstance(connection, DirectConnection) and connection.send_without_waiting(command):
            self._connection = connection
        else:
            self._pool.give_back(connection)
        return bool(self._connection)

    def _swap(self, connection: Connection, writes: Sequence[Write]) -> list[Outcome]:
        names = [self._name(write.key) for write in writes]
        arguments: list[Any] = []
        outcomes = []
        for write in writes:
            if isinstance(write, Put):
                arguments += write.if_version, write.value, math.ceil(write.ttl * 1000)
                outcomes.append(Outcome(True, [Record(write.value, write.value)]))
            else:
                arguments += write.if_version, b"", 0
                outcomes.append(Outcome(True, [None]))
        for position, stored in self._run_swap(connection, names, arguments):
            outcomes[position] = Outcome(False, [self._record(stored)])
        return outcomes

    def _run_swap(self, connection: Connection, names: list[str], arguments: list[Any]) -> Any:
        """With EVAL, since the documented permissions do not include EVALSHA."""
        if not self._on_cluster or len(names) == 1:
            return connection.call("EVAL", _SWAP, len(names), *names, *arguments)
        commands: list[tuple[str, Command]] = [
            (name, ("EVAL", _SWAP, 1, name, *arguments[3 * at : 3 * at + 3]))
            for at, name in enumerate(names)
        ]
        routed = cast(RoutedConnection, connection)
        replies = routed.call_many(commands, lambda each: connection.call(*each))
        return [(at, stored) for at, refused in enumerate(replies) for _, stored in refused]

    def _name(self, key: Key) -> str:
        return self.prefix + well_formed(key.name)

    def _record(self, stored: bytes | None) -> Record | None:
        return Record(stored, stored) if stored else None


def _size(write: Write) -> int:
    return len(write.value) if isinstance(write, Put) else 0
