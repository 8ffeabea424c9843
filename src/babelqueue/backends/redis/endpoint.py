"""One address, which may come to lead to another server, as on hosted Redis after a failover."""

import time
from typing import Any

import redis

from babelqueue.backends.redis.connections import (
    FAILOVER_TIMEOUT,
    Argument,
    DirectConnection,
    is_from_a_replica,
    next_pause,
)


class EndpointConnection(DirectConnection):
    """A replaced primary keeps its connections open, so only a new one reaches its successor."""

    def call(self, *command: Argument) -> Any:
        give_up = pause = 0.0
        while True:
            try:
                self.send(command)
                return self.receive()
            except redis.ResponseError as error:
                if not is_from_a_replica(error):
                    raise
                self.close()
                give_up = give_up or time.monotonic() + FAILOVER_TIMEOUT
                if time.monotonic() > give_up:
                    # As an outage, so that the rest of a batch does not wait as long again.
                    raise redis.ConnectionError(str(error)) from None
            time.sleep(pause)
            pause = next_pause(pause)
