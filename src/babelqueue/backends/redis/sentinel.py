"""Redis Sentinel: which server is the primary.

A replaced primary takes writes, and later discards them, until a Sentinel tells it to stop. That
is some ten seconds after the failover, so waiting for READONLY is not enough: we keep asking.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel
from redis.utils import str_if_bytes

from babelqueue.backends.redis.routing import Address, Directory, NotSentError

_TRUSTED_FOR = 0.1
"""Seconds. A Sentinel takes about this long from starting a failover to promoting a replica."""
_SKIPPED_FOR = 10.0
"""Seconds for which a Sentinel that failed is not asked, while enough others answer."""
_LIMITS = {"socket_timeout": 1.0, "socket_connect_timeout": 1.0, "max_connections": 10_000}
"""Short timeouts, since publishes wait for the answer. Any number of threads may ask at once."""


class _Report(NamedTuple):
    """What one Sentinel says. Reports sort by epoch, and then by whether a failover has begun."""

    epoch: int
    is_failing_over: bool
    primary: Address


class SentinelDirectory(Directory):
    def __init__(
        self, sentinels: Sequence[Address], service: str, client_options: Mapping[str, Any]
    ) -> None:
        # By default, redis-py 6 and 7 would spend seconds on retrying a Sentinel that is down.
        options = {**client_options, **_LIMITS, "retry": Retry(NoBackoff(), 0)}
        self._sentinels: list[redis.Redis] = Sentinel(sentinels, sentinel_kwargs=options).sentinels
        self._service = service
        self._skipped_until: dict[redis.Redis, float] = {}
        self._answer: tuple[Address, float] | None = None

    def find(self, key: str) -> Address:
        answer = self._answer
        if answer is None or time.monotonic() > answer[1]:
            answer = self._answer = self._discover(), time.monotonic() + _TRUSTED_FOR
        return answer[0]

    def primaries(self) -> Collection[Address]:
        return [self._discover()]

    def forget(self) -> None:
        self._answer = None

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.connection_pool.disconnect(inuse_connections=False)

    def _discover(self) -> Address:
        """Ask them all, since only the one that leads a failover knows of it from the start."""
        reports: list[_Report] = []
        problem = ""
        # A minority may be partitioned with the old primary, and not know of its replacement.
        needed = math.ceil(len(self._sentinels) / 2)
        for sentinel in sorted(self._sentinels, key=self._is_skipped):
            if len(reports) >= needed and self._is_skipped(sentinel):
                break
            try:
                reports.append(self._ask(sentinel))
            except redis.RedisError as error:
                problem = str(error)
                self._skipped_until[sentinel] = time.monotonic() + _SKIPPED_FOR
        if len(reports) < needed:
            raise redis.ConnectionError(
                f"{len(reports)} of {len(self._sentinels)} Sentinels named a primary for "
                f"{self._service!r}: {problem}"
            )
        latest = max(reports)
        if latest.is_failing_over:
            raise NotSentError(f"a failover of {self._service!r} is under way")
        return latest.primary

    def _is_skipped(self, sentinel: redis.Redis) -> bool:
        return self._skipped_until.get(sentinel, 0) > time.monotonic()

    def _ask(self, sentinel: Any) -> _Report:
        # Not `sentinel_master()`, which raises TypeError in redis-py 6.4.
        state = sentinel.execute_command("SENTINEL MASTER", self._service)
        epoch, step = state["config-epoch"], state.get("failover-state")
        if step in ("reconf_slaves", "update_config"):
            # The new primary serves already, but the state still has the old one's address.
            primary = sentinel.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", self._service)
            return _Report(epoch, False, (str_if_bytes(primary[0]), primary[1]))
        return _Report(epoch, step is not None, (state["ip"], state["port"]))
