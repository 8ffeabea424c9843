"""Redis Cluster: which node holds a key, and names that keep a queue's keys in one slot."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import redis
from redis.crc import key_slot

from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.redis.layouts import Keys, LaravelLayout, Layout, ListLayout, Place
from babelqueue.transports.redis.links import DirectLink
from babelqueue.transports.redis.routing import Address, Directory

_has_hash_tag = re.compile(r"[^{]*\{[^}]+\}").match


class ClusterDirectory(Directory):
    def __init__(self, seeds: Sequence[Address], connection: Callable[..., Any]) -> None:
        self._seeds = seeds
        self._connection = connection
        self._nodes = list(seeds)
        self._owners: dict[int, Address] = {}

    def find(self, key: str) -> Address:
        slot = _slot(key)
        if owner := self._owners.get(slot) or self._discover().get(slot):
            return owner
        raise redis.ConnectionError(f"no node of the cluster serves slot {slot}")

    def primaries(self) -> Collection[Address]:
        return set(self._discover().values())

    def forget(self) -> None:
        self._owners = {}

    def moved(self, slot: int, address: Address) -> None:
        self._owners[slot] = address

    def _discover(self) -> dict[int, Address]:
        """Not through `RedisCluster`, which in redis-py 5 drops the check of a TLS host name."""
        problem = redis.RedisError()
        for address in self._nodes:
            try:
                self._owners = owners = self._ask(address)
                return owners
            except redis.RedisError as error:
                problem = error
                self._nodes = sorted(self._nodes, key=address.__eq__)  # Next time, ask it last.
        raise redis.ConnectionError(str(problem))

    def _ask(self, address: Address) -> dict[int, Address]:
        host, port = address
        with closing(DirectLink(partial(self._connection, host=host, port=port))) as link:
            ranges = link.call("CLUSTER", "SLOTS")
        if not ranges:
            raise redis.ConnectionError("the cluster has no slots assigned")
        owners: dict[int, Address] = {}
        known = list(self._seeds)
        for first, last, *nodes in ranges:
            # The primary comes first. A node with no host is at the one that was asked.
            addresses = [((node[0] or b"").decode() or host, node[1]) for node in nodes]
            owners |= dict.fromkeys(range(first, last + 1), addresses[0])
            known += addresses
        self._nodes = list(dict.fromkeys([address, *known]))
        return owners


class _Tagged(Layout):
    """Puts the queue's name in braces, as Laravel does, unless it has a hash tag of its own."""

    def keys(self, queue: str) -> Keys:
        return super().keys(tagged(queue))  # type: ignore[safe-super]

    def destination(self, queue: str, place: Place) -> tuple[str, ...]:
        return super().destination(tagged(queue), place)  # type: ignore[safe-super]

    def share_a_script(self, key: str, other: str) -> bool:
        return _slot(key) == _slot(other)


class ClusterListLayout(_Tagged, ListLayout):
    pass


class ClusterLaravelLayout(_Tagged, LaravelLayout):
    def __init__(self, prefix: str) -> None:
        if not _has_hash_tag(prefix + tagged("queue")):
            raise ConfigurationError(
                f"the key prefix {prefix!r} would scatter a queue over the cluster; remove the {{}}"
            )
        super().__init__(prefix)


def tagged(queue: str) -> str:
    if queue.startswith("}"):
        raise ConfigurationError(f"on a cluster, a queue's name cannot start with }}: {queue!r}")
    return queue if _has_hash_tag(queue) else f"{{{queue}}}"


def _slot(key: str) -> int:
    return key_slot(key.encode())
