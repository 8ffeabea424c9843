"""Links that follow a key to whichever server holds it now."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from babelqueue.transports.redis.links import (
    FAILOVER_TIMEOUT,
    Argument,
    DirectLink,
    Link,
    is_from_a_replica,
    next_pause,
)

Address = tuple[str, int]

_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError)


class NotSentError(redis.ConnectionError):
    """The command has not left, and there may be a server for it in a moment."""


class Directory(ABC):
    """Knows which server holds a key. All the links of a transport share one."""

    @abstractmethod
    def find(self, key: str) -> Address: ...

    @abstractmethod
    def primaries(self) -> Collection[Address]: ...

    @abstractmethod
    def forget(self) -> None:
        """Ask the servers again before the next answer."""

    def moved(self, slot: int, address: Address) -> None:
        self.forget()

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. They are made again when needed."""


class RoutedLink(Link):
    """Sends a command again only if the server said that it did not run it."""

    def __init__(self, directory: Directory, connection: Callable[..., Any]) -> None:
        self._directory = directory
        self._connection = connection
        self._links: dict[Address, DirectLink] = {}

    def call(self, *command: Argument) -> Any:
        key = str(command[3 if command[0] in ("EVAL", "EVALSHA") else 1])
        give_up, pause = time.monotonic() + FAILOVER_TIMEOUT, 0.0
        while True:
            try:
                return self._call_once(key, command)
            except redis.RedisError as error:
                self._learn_from(error)
                if not _did_not_run(error) or time.monotonic() > give_up:
                    raise
            time.sleep(pause)
            pause = next_pause(pause)

    def watch(self, key: str, seconds: float) -> bool:
        try:
            return self._link_to(self._directory.find(key)).watch(key, seconds)
        except redis.RedisError as error:
            self._learn_from(error)
            if _did_not_run(error) or str(error).startswith("UNBLOCKED"):
                return True
            raise

    def primaries(self) -> Sequence[DirectLink]:
        return [self._link_to(address) for address in self._directory.primaries()]

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._directory.close()

    def _call_once(self, key: str, command: tuple[Argument, ...]) -> Any:
        link = self._reach(key)
        try:
            return link.call(*command)
        except MovedError:  # A kind of AskError, but for good and not for one command.
            raise
        except AskError as redirection:
            link = self._link_to(redirection.node_addr)
        link.call("ASKING")
        return link.call(*command)

    def _reach(self, key: str) -> DirectLink:
        """Connect first, since until the command leaves another server can still have it."""
        address = self._directory.find(key)
        link = self._link_to(address)
        try:
            link.connect()
        except _UNREACHABLE as error:
            self._directory.forget()
            if self._directory.find(key) == address:
                raise
            raise NotSentError(str(error)) from None
        return link

    def _link_to(self, address: Address) -> DirectLink:
        if address not in self._links:
            host, port = address
            self._links[address] = DirectLink(partial(self._connection, host=host, port=port))
        return self._links[address]

    def _learn_from(self, error: redis.RedisError) -> None:
        if isinstance(error, MovedError):
            self._directory.moved(error.slot_id, error.node_addr)
        elif isinstance(error, (*_UNREACHABLE, ClusterDownError)) or is_from_a_replica(error):
            self._directory.forget()


def _did_not_run(error: redis.RedisError) -> bool:
    return isinstance(error, AskError | TryAgainError | NotSentError) or is_from_a_replica(error)
