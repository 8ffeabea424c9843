"""Returns due messages and expired leases, which the SDKs of other languages do not do."""

import logging
import time
from collections.abc import Sequence

from babelqueue.exceptions import TransportError
from babelqueue.transports.redis.transport import RedisTransport

log = logging.getLogger("babelqueue.reinjector")

PAUSE = 0.1
PAUSE_AFTER_ERROR = 1.0


class RetryReinjector:
    def __init__(self, url: str, *, work_topics: Sequence[str]) -> None:
        self._transport = RedisTransport(url)
        self._queues = work_topics
        self._stopped = False

    def run(self) -> None:
        log.info(
            "returning due messages and expired leases on %s", ", ".join(map(repr, self._queues))
        )
        while not self._stopped:
            pause = PAUSE
            for queue in self._queues:
                try:
                    self._transport.admin.move_due(queue, recover=True)
                except TransportError as error:
                    log.warning("%s", error)
                    pause = PAUSE_AFTER_ERROR
            time.sleep(pause)

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        self._transport.close()
