"""Finds queues among a server's keys, since no SDK keeps a list of them."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import redis

from babelqueue.backends.redis.connections import ConnectionPool, DirectConnection
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import TransportError
from babelqueue.transports.browser import QueueNames
from babelqueue.transports.redis.layouts import Layout

_KEYS_PER_CALL = 2_000
"""SCAN takes about two milliseconds for this many."""


class QueueFinder:
    """Sweeps each primary with SCAN. A sweep after the first can be spread over many calls."""

    def __init__(self, pool: ConnectionPool, layout: Layout) -> None:
        self._pool = pool
        self._layout = layout
        self._pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", layout.prefix) + "*"
        self._reset()
        reset_after_fork(self._reset)

    def queues(self, seconds: float) -> QueueNames:
        with self._lock:
            connection = self._pool.borrow()
            try:
                self._sweep(connection.primaries(), time.monotonic() + seconds)
            except redis.ResponseError:  # SCAN is forbidden or renamed.
                return QueueNames([], is_complete=False)
            except redis.RedisError as error:
                raise TransportError(f"could not list the queues on Redis: {error}") from None
            finally:
                self._pool.give_back(connection)
            return QueueNames(sorted(self._found.union(self._known or ())))

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._known: set[str] | None = None
        """What the last whole sweep found."""
        self._found: set[str] = set()
        self._cursors: dict[tuple[int, str], bytes] = {}
        """What is left of this sweep, by server and type of key."""

    def _sweep(self, servers: Sequence[DirectConnection], deadline: float) -> None:
        if not self._cursors or max(self._cursors)[0] >= len(servers):
            passes = ((at, kind) for at in range(len(servers)) for kind in ("list", "zset"))
            self._cursors = dict.fromkeys(passes, b"0")
        while self._cursors:
            at, kind = step = next(iter(self._cursors))
            options = "MATCH", self._pattern, "COUNT", _KEYS_PER_CALL, "TYPE", kind
            cursor, keys = servers[at].call("SCAN", self._cursors[step], *options)
            self._found.update(self._queues_among(servers[at], keys, kind))
            self._cursors[step] = cursor
            if cursor == b"0":
                del self._cursors[step]
            elif self._known is not None and time.monotonic() > deadline:
                return
        self._known, self._found = self._found, set()

    def _queues_among(
        self, server: DirectConnection, keys: list[bytes], kind: str
    ) -> Iterator[str]:
        candidates = {}
        for key in keys:
            with suppress(ValueError):
                if queue := self._layout.queue_of(key.decode(), is_list=kind == "list"):
                    candidates[key] = check_queue_name(queue)
        if not candidates:
            return
        command = "LRANGE" if kind == "list" else "ZRANGE"
        heads = server.pipeline([(command, key, 0, 0) for key in candidates])
        for queue, head in zip(candidates.values(), heads, strict=True):
            # An error in place of the head is a key that this user may not read.
            if isinstance(head, list) and head and self._is_a_queue(queue, head[0]):
                yield queue

    def _is_a_queue(self, queue: str, head: bytes) -> bool:
        """With no prefix to go by, another program's list is told apart by its first entry."""
        if self._layout.prefix or queue.endswith(".dlq") or b'"__bq_frame"' in head:
            return True
        return b'"meta"' in head and b'"data"' in head and (b'"job"' in head or b'"urn"' in head)
