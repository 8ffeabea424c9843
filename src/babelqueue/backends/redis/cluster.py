"""Redis Cluster: which node holds a key."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import redis
from redis.crc import key_slot

from babelqueue.backends.redis.connections import DirectConnection
from babelqueue.backends.redis.routing import Address, Directory


class ClusterDirectory(Directory):
    def __init__(self, seeds: Sequence[Address], create: Callable[..., Any]) -> None:
        self._seeds = seeds
        self._create = create
        self._nodes = list(seeds)
        self._owners: dict[int, Address] = {}

    def find(self, key: str) -> Address:
        slot = slot_of(key)
        if owner := self._owners.get(slot) or self._discover().get(slot):
            return owner
        raise redis.ConnectionError(f"no node of the cluster serves slot {slot}")

    def node_of(self, key: str) -> Address | None:
        return self._owners.get(slot_of(key))

    def primaries(self) -> Collection[Address]:
        return set(self._discover().values())

    def forget(self) -> None:
        self._owners = {}

    def moved(self, slot: int, address: Address) -> None:
        self._owners[slot] = address

    def _discover(self) -> dict[int, Address]:
        """Avoids `RedisCluster`, which in redis-py 5 does not check a TLS host name."""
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
        with closing(DirectConnection(partial(self._create, host=host, port=port))) as connection:
            ranges = connection.call("CLUSTER", "SLOTS")
        if not ranges:
            raise redis.ConnectionError("the cluster has no slots assigned")
        owners: dict[int, Address] = {}
        known = list(self._seeds)
        for first, last, *nodes in ranges:
            # The primary comes first. An empty host means the host that was asked.
            addresses = [((node[0] or b"").decode() or host, node[1]) for node in nodes]
            owners |= dict.fromkeys(range(first, last + 1), addresses[0])
            known += addresses
        self._nodes = list(dict.fromkeys([address, *known]))
        return owners


def slot_of(key: str) -> int:
    return key_slot(key.encode())
