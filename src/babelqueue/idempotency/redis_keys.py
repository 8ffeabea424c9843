"""How idempotency records are laid out in Redis: a key for each, which holds only the value."""

import math
from collections.abc import Sequence
from typing import Any, cast

from babelqueue.backends.redis.connections import Connection
from babelqueue.backends.redis.routing import Command, RoutedConnection
from babelqueue.core.batching import batches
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


class RedisKeys(RedisState):
    """Only what `SharedStore` needs: reading one key, and groups of one conditional write.

    Every release shares these keys. They have no room for a version, so the value serves as one.
    That is enough, since each claim's value names a holder that is never used again.
    """

    _commands = "EVAL, GET, SET, PEXPIRE and DEL"

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for writes in batches([write for (write,) in groups], _size, _BATCH):
            outcomes += self._using(self._swap, writes)
        return outcomes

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
