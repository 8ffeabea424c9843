"""Connections that threads share."""

from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from queue import Empty, LifoQueue

from babelqueue.backends.redis.connections import Connect, Connection
from babelqueue.core.forks import reset_after_fork

_CONNECTIONS_PER_SERVER = 16
_LONGEST_WAIT = 1.0


class BoundedPool:
    """Lets very many threads take turns on a few connections to each server."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._router = connect()
        self._reset()
        reset_after_fork(self._reset)

    @contextmanager
    def borrow(self, key: str) -> Iterator[Connection]:
        """A pool for each node, so that a node that hangs holds up only its own keys."""
        node = self._router.node_of(key)
        idle = self._idle.get(node) or self._idle.setdefault(node, self._new_pool())
        try:
            connection = idle.get(timeout=_LONGEST_WAIT)
        except Empty:
            # The server is hanging. In a line, each thread would wait out the others' timeouts.
            with closing(self._connect()) as extra:
                yield extra
            return
        try:
            yield connection
        finally:
            idle.put(connection)

    def close(self) -> None:
        """Close the connections that are not in use. They connect again when needed."""
        for idle in list(self._idle.values()):
            with idle.mutex:
                for connection in idle.queue:
                    connection.close()

    def _new_pool(self) -> LifoQueue[Connection]:
        idle: LifoQueue[Connection] = LifoQueue()
        for _ in range(_CONNECTIONS_PER_SERVER):
            idle.put(self._connect())
        return idle

    def _reset(self) -> None:
        self._idle: dict[Hashable, LifoQueue[Connection]] = {}
