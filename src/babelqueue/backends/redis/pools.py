"""Lets very many threads take turns on a few connections."""

import time
from collections.abc import Hashable
from queue import Empty, SimpleQueue

from babelqueue.backends.redis.connections import Connect, Connection, ConnectionPool
from babelqueue.core.forks import reset_after_fork

_CONNECTIONS_PER_NODE = 16
_LONGEST_WAIT = 1.0


class BoundedPool:
    """Each cluster node has its own limit, so that a node that hangs holds up only its own keys."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._router = connect()
        self._reset()
        reset_after_fork(self._reset)

    def borrow(self, key: str) -> "Loan":
        node = self._router.node_of(key)
        return Loan(self._pools.get(node) or self._pools.setdefault(node, _NodePool(self._connect)))

    def close(self) -> None:
        """Close the connections that are not in use."""
        for pool in list(self._pools.values()):
            pool.close()

    def _reset(self) -> None:
        self._pools: dict[Hashable, _NodePool] = {}


class _NodePool(ConnectionPool):
    def __init__(self, connect: Connect) -> None:
        super().__init__(connect)
        self.permits: SimpleQueue[bool] = SimpleQueue()  # Much quicker than a Semaphore.
        for _ in range(_CONNECTIONS_PER_NODE):
            self.permits.put(True)
        self._lent_at = 0.0

    def take_permit(self) -> bool:
        """False if the server hangs, so that no thread waits out all the others' timeouts."""
        while True:
            try:
                self.permits.get(timeout=_LONGEST_WAIT)
                self._lent_at = time.monotonic()
                return True
            except Empty:
                if time.monotonic() - self._lent_at >= _LONGEST_WAIT:
                    return False


class Loan:
    """A connection, for the length of a `with` block."""

    def __init__(self, pool: _NodePool) -> None:
        self._pool = pool

    def __enter__(self) -> Connection:
        self._has_permit = self._pool.take_permit()
        self._connection = self._pool.borrow()
        return self._connection

    def __exit__(self, *exc_info: object) -> None:
        if self._has_permit:
            self._pool.give_back(self._connection)
            self._pool.permits.put(True)
        else:
            self._connection.close()
