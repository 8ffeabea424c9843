"""How idempotency records are laid out in Redis: a key for each, which holds only the value."""

import math
from collections.abc import Sequence

from babelqueue.backends.redis.connections import Connection
from babelqueue.envelope.text import well_formed
from babelqueue.state.base import Group, Key, Outcome, Put, Record, Write
from babelqueue.state.redis import RedisState

# The expected value, the new one and its ttl. An empty value stands for no key.
_SWAP = b"""local old = redis.call('GET', KEYS[1]) or ''
if old ~= ARGV[1] then return old end
if ARGV[2] == '' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end"""


class RedisKeys(RedisState):
    """Only what `SharedStore` needs: reading one key, and one conditional `Put` or `Delete`.

    Every release shares these keys. They have no room for a version, so the value serves as one.
    That is enough, since each claim's value names a holder that is never used again.
    """

    _commands = "EVAL, GET, SET, PEXPIRE and DEL"

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        ((write,),) = groups
        return [self._using(self._swap, write)]

    def _swap(self, connection: Connection, write: Write) -> Outcome:
        assert write.if_version is not None
        new, ttl = (
            (write.value, math.ceil(write.ttl * 1000)) if isinstance(write, Put) else (b"", 0)
        )
        # The documented permissions do not include EVALSHA.
        old = connection.call("EVAL", _SWAP, 1, self._name(write.key), write.if_version, new, ttl)
        return Outcome(old is None, [self._record(new if old is None else old)])

    def _name(self, key: Key) -> str:
        return self.prefix + well_formed(key.name)

    def _record(self, stored: bytes | None) -> Record | None:
        return Record(stored, stored) if stored else None
