"""A real Redis Cluster of three primaries."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

from redis.crc import key_slot

from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis_node import Node, hosts
from tests.support import wait_until

SLOTS = 16384


class RedisCluster(ExitStack):
    def __init__(self, directory, tls=None, options=()):
        super().__init__()
        self._directory, self._tls, self._options = Path(directory), tls, options
        self.nodes = []

    @property
    def url(self):
        return f"redis{'s' if self._tls else ''}+cluster://{hosts(self.nodes[:2])}"

    def __enter__(self):
        with ExitStack() as starting:
            starting.push(self)
            for third in range(3):
                slots = range(third * SLOTS // 3, (third + 1) * SLOTS // 3)
                _cluster(self._add_node(), "ADDSLOTS", *slots)
            wait_until(lambda: all(_is_up(node) for node in self.nodes))
            starting.pop_all()
        return self

    def owner(self, key):
        slot = key_slot(key.encode())
        ranges = _cluster(self.nodes[0], "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextmanager
    def migrating(self, key):
        """Moves the key's slot to the node that it yields. The keys go when the block ends."""
        slot, source = key_slot(key.encode()), self.owner(key)
        target = self.nodes[(self.nodes.index(source) + 1) % 3]
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", _cluster(target, "MYID"))
        yield target
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 1):
            source.client.migrate(LOOPBACK, target.port, keys, 0, 10_000)
        for node in dict.fromkeys([target, source, *self.nodes]):
            _cluster(node, "SETSLOT", slot, "NODE", _cluster(target, "MYID"))

    def _add_node(self):
        bus = free_port()
        options = "--cluster-enabled", "yes", "--cluster-port", bus, *self._options
        node = Node(self._directory / f"node-{len(self.nodes)}", *options, tls=self._tls)
        self.enter_context(node)
        _cluster(node, "SET-CONFIG-EPOCH", len(self.nodes) + 1)
        for other in self.nodes:
            _cluster(other, "MEET", LOOPBACK, node.port, bus)
        self.nodes.append(node)
        return node


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


def _is_up(node):
    return b"cluster_state:ok" in _cluster(node, "INFO")


SERVER = RedisCluster
