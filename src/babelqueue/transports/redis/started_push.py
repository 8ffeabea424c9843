"""A push that `apublish` writes from the event loop, and whose reply is read later."""

import redis
from redis.exceptions import NoScriptError

from babelqueue.backends.redis.connections import (
    ConnectionPool,
    DirectConnection,
    failure,
    is_from_a_replica,
)
from babelqueue.exceptions import PublishError
from babelqueue.transports.base import StartedSend


class StartedPush(StartedSend):
    """Holds a borrowed connection until it has the reply."""

    def __init__(self, pool: ConnectionPool, connection: DirectConnection, queue: str) -> None:
        self._pool = pool
        self._connection = connection
        self._queue = queue

    def fileno(self) -> int:
        return self._connection.fileno()

    def finish_if_confirmed(self) -> bool:
        return self._connection.has_short_success() and self.finish()

    def finish(self) -> bool:
        try:
            self._connection.receive()
        except redis.RedisError as error:
            if isinstance(error, NoScriptError) or is_from_a_replica(error):
                return False
            raise PublishError(str(failure("publish to", self._queue, error)), [0]) from None
        finally:
            self._pool.give_back(self._connection)
        return True
