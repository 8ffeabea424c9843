"""Connections that follow a key to whichever server holds it now."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, NoScriptError, TryAgainError

from babelqueue.backends.redis.connections import (
    FAILOVER_TIMEOUT,
    Argument,
    Connection,
    DirectConnection,
    is_from_a_replica,
    next_pause,
)

Address = tuple[str, int]
Command = tuple[Argument, ...]

_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError)


class NotSentError(redis.ConnectionError):
    """The command was not sent, and a server may soon be available for it."""


class Directory(ABC):
    """Knows which server holds a key. All the connections of a transport share one."""

    @abstractmethod
    def find(self, key: str) -> Address: ...

    @abstractmethod
    def primaries(self) -> Collection[Address]: ...

    @abstractmethod
    def forget(self) -> None:
        """Ask the servers again before the next answer."""

    def node_of(self, key: str) -> Address | None:
        return None

    def moved(self, slot: int, address: Address) -> None:
        self.forget()

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. They are made again when needed."""


class RoutedConnection(Connection):
    """Sends a command again only if the server said that it did not run it."""

    def __init__(self, directory: Directory, create: Callable[..., Any]) -> None:
        self._directory = directory
        self._create = create
        self._connections: dict[Address, DirectConnection] = {}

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

    def call_many(
        self,
        commands: Sequence[tuple[str, Command]],
        call_alone: Callable[[Command], Any],
    ) -> list[Any]:
        """The replies, with one round trip for each node. Each command comes with one of its keys.

        Each runs at most once. `call_alone` is given those that did not run, because a slot has
        moved or a script is not loaded, so commands may run out of order.
        """
        by_node = defaultdict(list)
        replies: dict[int, Any] = {}
        try:
            for position, (key, _) in enumerate(commands):
                by_node[self._directory.find(key)].append(position)
            for positions in by_node.values():
                node = self._reach(commands[positions[0]][0])
                received = node.pipeline([commands[position][1] for position in positions])
                replies.update(zip(positions, received, strict=True))
        except redis.RedisError as error:
            self._learn_from(error)
            if not _did_not_run(error):
                raise
        for position, (_, command) in enumerate(commands):
            if isinstance(reply := replies.get(position), redis.RedisError):
                self._learn_from(reply)
                if not (isinstance(reply, NoScriptError) or _did_not_run(reply)):
                    raise reply
                del replies[position]
            if position not in replies:
                replies[position] = call_alone(command)
        return [replies[position] for position in range(len(commands))]

    def direct(self, key: str) -> DirectConnection:
        return self._connection_to(self._directory.find(key))

    def node_of(self, key: str) -> Address | None:
        return self._directory.node_of(key)

    def primaries(self) -> Sequence[DirectConnection]:
        return [self._connection_to(address) for address in self._directory.primaries()]

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._directory.close()

    def _call_once(self, key: str, command: tuple[Argument, ...]) -> Any:
        connection = self._reach(key)
        try:
            return connection.call(*command)
        except MovedError:  # A kind of AskError, but the slot has moved permanently.
            raise
        except AskError as redirection:
            connection = self._connection_to(redirection.node_addr)
        connection.call("ASKING")
        return connection.call(*command)

    def _reach(self, key: str) -> DirectConnection:
        """Connect before sending, since a command that was not sent may go to another server."""
        address = self._directory.find(key)
        connection = self._connection_to(address)
        try:
            connection.connect()
        except _UNREACHABLE as error:
            self._directory.forget()
            if self._directory.find(key) == address:
                raise
            raise NotSentError(str(error)) from None
        return connection

    def _connection_to(self, address: Address) -> DirectConnection:
        if address not in self._connections:
            host, port = address
            self._connections[address] = DirectConnection(
                partial(self._create, host=host, port=port)
            )
        return self._connections[address]

    def _learn_from(self, error: redis.RedisError) -> None:
        if isinstance(error, MovedError):
            self._directory.moved(error.slot_id, error.node_addr)
        elif isinstance(error, (*_UNREACHABLE, ClusterDownError)) or is_from_a_replica(error):
            self._directory.forget()


def _did_not_run(error: redis.RedisError) -> bool:
    return isinstance(error, AskError | TryAgainError | NotSentError) or is_from_a_replica(error)


def is_rerouted(error: redis.RedisError) -> bool:
    """Whether a blocking command ended because its key belongs to another server now."""
    return _did_not_run(error) or str(error).startswith("UNBLOCKED")
