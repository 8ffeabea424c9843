"""A store for workers on many machines."""

import math
from datetime import timedelta
from typing import Any

from babelqueue.core.urls import UrlOptions
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import TransportError, missing_extra
from babelqueue.idempotency.store import LEASE, TTL, ClaimingStore, Entry

# A value is "<holder>:<result>", and a finished message has no holder.
_READ = """
local value = redis.call('GET', KEYS[1])
local is_ours = value and value:sub(1, #ARGV[1] + 1) == ARGV[1] .. ':'
"""
_PUT = f"""{_READ}
if value and (ARGV[1] == '' or not is_ours) then return value end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
"""
_RENEW = f"{_READ} if is_ours then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end"
_DELETE = f"{_READ} if is_ours then redis.call('DEL', KEYS[1]) end"


class RedisStore(ClaimingStore):
    """One key for each message, named `key_prefix` plus its id. `url` may be the queue's."""

    def __init__(
        self,
        url: str,
        *,
        ttl: float | timedelta = TTL,
        lease: float | timedelta = LEASE,
        key_prefix: str = "babelqueue:idempotency:",
    ) -> None:
        super().__init__(ttl=ttl, lease=lease)
        try:
            from redis import RedisError

            from babelqueue.backends.redis import connections, urls
        except ModuleNotFoundError as error:
            raise missing_extra("RedisStore", error.name, "redis") from None
        query = UrlOptions(url)
        for only_for_queues in ("laravel", "prefix", "retry_after"):
            query.remaining.pop(only_for_queues, None)
        self._pool = connections.ConnectionPool(urls.connect_to(query))
        self._prefix = urls.check_prefix(key_prefix)
        self._redis_error = RedisError

    def close(self) -> None:
        self._pool.close()

    def _get(self, key: str) -> Entry | None:
        return _entry_of(self._call("GET", self._name(key)))

    def _put(self, key: str, entry: Entry, lifetime: float, holder: str | None) -> Entry | None:
        value = f"{entry.holder or ''}:".encode() + entry.result
        return _entry_of(self._run(_PUT, key, holder, value, math.ceil(lifetime * 1000)))

    def _renew(self, key: str, holder: str | None) -> None:
        self._run(_RENEW, key, holder, math.ceil(self._lifetime(holder) * 1000))

    def _delete(self, key: str, holder: str | None) -> None:
        self._run(_DELETE, key, holder)

    def _name(self, key: str) -> str:
        return self._prefix + well_formed(key)

    def _run(self, script: str, key: str, holder: str | None, *arguments: bytes | int) -> Any:
        return self._call("EVAL", script, 1, self._name(key), holder or "", *arguments)

    def _call(self, *command: bytes | str | int) -> Any:
        connection = self._pool.borrow()
        try:
            return connection.call(*command)
        except self._redis_error as error:
            # Not its text, which may repeat a password or a result.
            raise TransportError(
                f"could not use the keys {self._prefix}* in Redis ({type(error).__name__}); check "
                "that it is up and has memory, and that the URL's user may run EVAL, GET, SET, "
                "PEXPIRE and DEL on them"
            ) from None
        finally:
            self._pool.give_back(connection)


def _entry_of(value: bytes | None) -> Entry | None:
    if value is None:
        return None
    holder, _, result = value.partition(b":")
    return Entry(holder.decode() or None, result)
