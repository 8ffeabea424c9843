"""Connections to Redis. redis-py connects and parses, but its pool and retries are not used."""

import hashlib
import select
import selectors
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import hiredis
import redis

from babelqueue.backends.clock import ServerClock
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import TransportError

Argument = bytes | str | int | float
Connect = Callable[[], "Connection"]
"""Makes a connection that has not connected yet."""

FAILOVER_TIMEOUT = 5.0
"""Seconds for which a command waits for a failover or a slot's migration to end."""
_CLOCK_TRUSTED_FOR = 1.0
_SMALL_ARGUMENT = 800
_LARGE_COMMAND = 64 * 1024
_FITS_ANY_SOCKET = 4096
"""Bytes that an idle socket takes at once, even with the smallest send buffer."""
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Windows has no poll.

# A connection of redis-py 5 raises these as plain errors.
_CLUSTER_ERRORS: dict[str, Callable[[str], redis.RedisError]] = {
    "ASK": redis.exceptions.AskError,
    "MOVED": redis.exceptions.MovedError,
    "TRYAGAIN": redis.exceptions.TryAgainError,
    "CLUSTERDOWN": redis.exceptions.ClusterDownError,
}
_REMEDIES = {
    "WRONGTYPE": "another kind of data has one of the queue's keys; rename it or the queue",
    "maxmemory": "free some memory in Redis, or raise maxmemory",
    "permission": "grant the Redis user the keys and commands that docs/brokers/redis.md lists",
    "can't run this command": "grant the Redis user the commands that docs/brokers/redis.md lists",
    "read only": "point the URL at the primary",
    "replica-serve-stale-data": "point the URL at the primary",
    "rehashing of slot": "try again once the cluster has finished moving the queue's slot",
    "is under way": "try again once it has finished",
    "No such master": "put the name that the Sentinels monitor in the URL's path",
    "cluster support disabled": "the server is not part of a cluster, so use redis://",
    "same slot": "the server is part of a cluster, so use redis+cluster://",
}


class Script:
    def __init__(self, source: bytes) -> None:
        self.source = source
        self.sha = hashlib.sha1(source, usedforsecurity=False).hexdigest()


class Connection(ABC):
    """For one thread at a time. It connects on first use, and again after any break."""

    @abstractmethod
    def call(self, *command: Argument) -> Any:
        """Run the command at most once. A second try could repeat a write whose reply was lost."""

    @abstractmethod
    def direct(self, key: str) -> "DirectConnection":
        """The connection to the server that holds the key now. It closes with this one."""

    @abstractmethod
    def primaries(self) -> Sequence["DirectConnection"]:
        """A connection to each server that takes writes. They close with this one."""

    @abstractmethod
    def close(self) -> None: ...

    def node_of(self, key: str) -> Hashable:
        """The cluster node that last held the key, or None. It asks no server."""
        return None

    def run(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        try:
            return self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except redis.exceptions.NoScriptError:
            return self.call("EVAL", script.source, len(keys), *keys, *arguments)

    def run_many(
        self, script: Script, keys: Sequence[Sequence[str]], *arguments: Argument
    ) -> list[Any]:
        """Run it for each set of keys, all on the server of the first, in at most two round trips.

        The first run loads the script and finds the server. A later one that Redis refuses has the
        error as its result.
        """
        results = [self.run(script, keys[0], *arguments)]
        if commands := [("EVALSHA", script.sha, len(each), *each, *arguments) for each in keys[1:]]:
            results += self.direct(keys[0][0]).pipeline(commands)
        return results

    def now(self, key: str) -> float:
        """The time on the key's server. A host whose clock is ahead would expire others' leases."""
        return self._clock.now(lambda: self._time_of(key))

    @cached_property
    def _clock(self) -> ServerClock:
        return ServerClock(_CLOCK_TRUSTED_FOR)

    def _time_of(self, key: str) -> float:
        seconds, microseconds = self.call("EVAL", "return redis.call('TIME')", 1, key)
        return int(seconds) + int(microseconds) / 1e6


class DirectConnection(Connection):
    """One connection to one server. `connect` makes a redis-py connection."""

    _connection: Any
    """None unless it is connected."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._forget()
        reset_after_fork(self._forget)

    def connect(self) -> None:
        """Raise now if the server cannot be reached."""
        if self._connection is None or self.unread_replies or self._is_broken():
            self.close()
            connection = self._connect()
            connection.connect()
            self._connection = connection

    def call(self, *command: Argument) -> Any:
        self.send(command)
        return self.receive()

    def direct(self, key: str) -> "DirectConnection":
        return self

    def primaries(self) -> Sequence["DirectConnection"]:
        return [self]

    def close(self) -> None:
        connection = self._connection
        self._forget()
        if connection is not None:
            connection.disconnect()

    def pipeline(self, commands: Sequence[tuple[Argument, ...]]) -> list[Any]:
        """One round trip. A command that Redis refuses has the error as its reply."""
        self.send(*commands)
        replies = []
        for _ in commands:
            try:
                replies.append(self.receive())
            except redis.ResponseError as error:
                replies.append(error)
        return replies

    def send(self, *commands: tuple[Argument, ...]) -> None:
        """Call `receive` once for each. Replies that are still unread are discarded."""
        self.connect()
        self._write(b"".join(map(_pack, commands)), len(commands))

    def send_without_waiting(self, command: tuple[Argument, ...]) -> bool:
        """False, with nothing sent, if it would have to connect or the write might block."""
        if (
            self._connection is None
            or isinstance(self._connection, redis.SSLConnection)  # It cannot peek at a reply.
            or self.unread_replies
            or len(packed := _pack(command)) > _FITS_ANY_SOCKET
            or self._is_broken()
        ):
            return False
        self._write(packed, 1)
        return True

    def send_behind(self, command: tuple[Argument, ...]) -> None:
        """As `send`, but keeps the unread replies. `receive` gives them in order."""
        self._write(_pack(command), self.unread_replies + 1)

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def has_short_success(self) -> bool:
        """Whether all of an integer or nil reply has arrived. It neither waits nor reads it."""
        poller = select.poll()
        poller.register(self._connection._sock, select.POLLIN)
        try:
            reply = self._connection._sock.recv(32, socket.MSG_PEEK) if poller.poll(0) else b""
        except OSError:
            return False
        return bool(reply.startswith((b":", b"$-", b"_")) and reply.endswith(b"\r\n"))

    def receive(self) -> Any:
        try:
            reply = self._connection.read_response(disable_decoding=True)
        except redis.ResponseError as error:
            self.unread_replies -= 1
            code, _, detail = str(error).partition(" ")
            if code in _CLUSTER_ERRORS:
                raise _CLUSTER_ERRORS[code](detail) from None
            raise
        except BaseException:
            self.close()
            raise
        self.unread_replies -= 1
        return reply

    def _write(self, packed: bytes, unread_replies: int) -> None:
        try:
            self._connection.send_packed_command([packed], check_health=False)
            self.unread_replies = unread_replies
        except BaseException:
            self.close()  # An interrupt must not leave a reply for the next command to read.
            raise

    def _is_broken(self) -> bool:
        """Whether the server hung up while we were idle. A command cannot be resent once sent."""
        try:
            return bool(self._connection.can_read())
        except redis.ConnectionError:
            return True

    def _forget(self) -> None:
        self._connection = None
        self.unread_replies = 0


class ConnectionPool:
    """Lends each caller a connection of its own, and keeps it for the next."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._idle: list[Connection] = []

    def borrow(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def give_back(self, connection: Connection) -> None:
        self._idle.append(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def readable(connections: Mapping[str, DirectConnection], seconds: float) -> list[str]:
    """Wait until any of them has a reply to receive, and return the names of those that have."""
    with _Selector() as selector:
        for name, connection in connections.items():
            selector.register(connection._connection._sock, selectors.EVENT_READ, name)
        names = [selected.data for selected, _ in selector.select(seconds)]
    # With TLS, a readable socket may hold no reply.
    return [name for name in names if connections[name]._connection.can_read()]


def is_from_a_replica(error: redis.RedisError) -> bool:
    """Whether the server turned the command down, unrun, because it is not the primary."""
    # Match the text, since Redis 6.2 wraps a script's errors. A replica refuses a script's first
    # write, so nothing has changed.
    signs = "against a read only replica", "replica-serve-stale-data", "UNBLOCKED force unblock"
    return isinstance(error, redis.ResponseError) and any(sign in str(error) for sign in signs)


def next_pause(pause: float) -> float:
    """Seconds between two tries of a command during a failover."""
    return min(2 * pause + 0.001, 0.1)


def _pack(command: tuple[Argument, ...]) -> bytes:
    """hiredis is quicker for many small arguments, and six times slower for large ones."""
    size = len(last) if isinstance(last := command[-1], bytes) else 0
    if size < _SMALL_ARGUMENT or size * len(command) < _LARGE_COMMAND:
        return hiredis.pack_command(command)  # type: ignore[arg-type, no-any-return]
    pieces = [b"*%d\r\n" % len(command)]
    for argument in command:
        raw = argument if isinstance(argument, bytes) else str(argument).encode()
        pieces += b"$%d\r\n" % len(raw), raw, b"\r\n"
    return b"".join(pieces)


def failure(doing: str, queue: str, error: redis.RedisError) -> TransportError:
    """Raise it `from None`, since Redis's own error text may repeat payloads and passwords."""
    cause = str(error).partition(", with args")[0].partition(" script: ")[0].rstrip(".")
    fallback = "check that Redis is up, and the URL's address, credentials and TLS options"
    remedy = next((text for sign, text in _REMEDIES.items() if sign in cause), fallback)
    return TransportError(f"could not {doing} queue {queue!r}: {cause}; {remedy}")
