"""The state store in Redis: one server, Sentinel or Cluster.

A record is a string, its version followed by its value, which Redis expires by itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Self, TypeVar, cast

import redis

from babelqueue.backends.redis import urls
from babelqueue.backends.redis.cluster import slot_of
from babelqueue.backends.redis.connections import Argument, Connection, ConnectionPool, Script
from babelqueue.backends.redis.routing import RoutedConnection
from babelqueue.core.batching import batches
from babelqueue.core.urls import UrlOptions
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import TransportError
from babelqueue.state.base import (
    VERSION_BYTES,
    Delete,
    Group,
    Key,
    Outcome,
    Page,
    Put,
    Record,
    StateStore,
    StoreRefusedError,
    check_groups,
    check_scan,
    new_version,
)
from babelqueue.state.deciding import record_maker

T = TypeVar("T")

_BATCH = 1000
"""Redis serves nobody else while a command runs, so none has more keys or groups than this."""
_SMALL = 4096
_COMMIT = Script((files(__package__) / "commit.lua").read_bytes())
_SWAP = Script((files(__package__) / "swap.lua").read_bytes())


class RedisState(StateStore):
    prefix = "babelqueue:state:"
    _commands = "the commands that docs/operating/state.md lists"

    def __init__(self, pool: ConnectionPool, on_cluster: bool) -> None:
        self._pool = pool
        self._on_cluster = on_cluster

    @classmethod
    def from_url(cls, url: str) -> Self:
        query = UrlOptions(url)
        for only_for_queues in ("laravel", "prefix", "retry_after"):
            query.remaining.pop(only_for_queues, None)
        return cls(ConnectionPool(urls.connect_to(query)), urls.topology(query.base) == "cluster")

    def now(self) -> float:
        return self._using(Connection.now, self.prefix + "clock")

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        stored: list[bytes | None] = []
        for start in range(0, len(keys), _BATCH):
            stored += self._using(self._read, [*map(self._name, keys[start : start + _BATCH])])
        return [*map(self._record, stored)]

    def commit(self, groups: Sequence[Group], *, durable: bool = True) -> list[Outcome]:
        """The server's own settings decide when it writes to disk, whatever `durable` says."""
        check_groups(groups)
        outcomes: list[Outcome] = []
        if not self._on_cluster and (writes := _independent(groups)):
            for start in range(0, len(writes), _BATCH):
                outcomes += self._using(self._swap_all, writes[start : start + _BATCH])
            return outcomes
        write = self._write_by_slot if self._on_cluster else self._write
        for batch in batches(filter(None, groups), _size, _BATCH):
            outcomes += self._using(write, batch)
        remaining = iter(outcomes)
        return [next(remaining) if group else Outcome(True, []) for group in groups]

    def scan(self, collection: str, partition: str, cursor: str = "", limit: int = 100) -> Page:
        check_scan(partition, limit)
        index = self._stem(Key(collection, "", partition)) + "#names"
        command = "ZRANGE", index, f"({well_formed(cursor)}", "+", "BYLEX", "LIMIT", 0, limit
        names = self._using(lambda connection: connection.call(*command))
        return self._page(collection, partition, [name.decode() for name in names], limit)

    def close(self) -> None:
        self._pool.close()

    def _stem(self, key: Key) -> str:
        """The part in braces chooses the cluster slot. It may not be empty, or hold a `}`."""
        tag = well_formed(key.shard).replace("%", "%25").replace("}", "%7D") or "%"
        return f"{self.prefix}{{{tag}}}{key.collection}"

    def _name(self, key: Key) -> str:
        collection, name, partition = key
        if name and not partition and name.isascii() and "%" not in name and "}" not in name:
            return f"{self.prefix}{{{name}}}{collection}"  # The same as `_stem`, but quicker.
        return f"{self._stem(key)}:{well_formed(key.name)}" if key.partition else self._stem(key)

    def _record(self, stored: bytes | None) -> Record | None:
        return None if stored is None else Record(stored[VERSION_BYTES:], stored[:VERSION_BYTES])

    def _read(self, connection: Connection, names: list[str]) -> Any:
        if len(names) == 1:
            return [connection.call("GET", names[0])]
        if not self._on_cluster:
            return connection.call("MGET", *names)
        commands = [(name, ("GET", name)) for name in names]
        return cast(RoutedConnection, connection).call_many(
            commands, lambda each: connection.call(*each)
        )

    def _write(self, connection: Connection, groups: Sequence[Group]) -> list[Outcome]:
        keys, arguments, strings = self._encode(groups)
        return [*map(self._outcome, strings, connection.run(_COMMIT, keys, *arguments))]

    def _swap_all(self, connection: Connection, writes: Sequence[Put | Delete]) -> list[Outcome]:
        arguments: list[Argument] = []
        outcomes, make = [], record_maker()
        for write in writes:
            condition = b"" if write.if_version is None else b"=" + write.if_version
            if isinstance(write, Put):
                record = make(write.value)
                arguments += condition, record.version + write.value, int(write.ttl * 1000) + 1
                outcomes.append(Outcome(True, [record]))
            else:
                arguments += condition, b"", b""
                outcomes.append(Outcome(True, [None]))
        refused = connection.run(_SWAP, [self._name(write.key) for write in writes], *arguments)
        for position, stored in zip(refused[::2], refused[1::2], strict=True):
            outcomes[position] = Outcome(False, [self._record(stored)])
        return outcomes

    def _write_by_slot(self, connection: Connection, groups: Sequence[Group]) -> list[Outcome]:
        """A script's keys must all be in one slot, so each slot gets a call of its own."""
        by_slot = defaultdict(list)
        for position, group in enumerate(groups):
            by_slot[slot_of(self._stem(group[0].key))].append(position)
        calls = [self._encode([groups[at] for at in positions]) for positions in by_slot.values()]
        replies = cast(RoutedConnection, connection).call_many(
            [
                (keys[0], ("EVALSHA", _COMMIT.sha, len(keys), *keys, *args))
                for keys, args, _ in calls
            ],
            lambda each: connection.call("EVAL", _COMMIT.source, *each[2:]),
        )
        outcomes: dict[int, Outcome] = {}
        for positions, (_, _, strings), reply in zip(by_slot.values(), calls, replies, strict=True):
            outcomes.update(zip(positions, map(self._outcome, strings, reply), strict=True))
        return [outcomes[position] for position in range(len(groups))]

    def _encode(
        self, groups: Sequence[Group]
    ) -> tuple[list[str], list[Argument], list[list[bytes | None]]]:
        """The script's keys and arguments, and for each group the strings that it would store."""
        keys: list[str] = []
        arguments: list[Argument] = []
        strings: list[list[bytes | None]] = []
        for group in groups:
            arguments.append(len(group))
            strings.append([])
            for write in group:
                if isinstance(write, Delete):
                    kind, string, ttl = b"delete", None, 0.0
                elif isinstance(write, Put):
                    kind, string, ttl = b"put", new_version() + write.value, write.ttl
                else:
                    kind, string, ttl = b"add", new_version() + b"%d" % write.amount, write.ttl
                key = write.key
                keys.append(self._name(key))
                if key.partition:
                    keys += self._stem(key) + "#names", self._stem(key) + "#expiries"
                condition = b"" if write.if_version is None else b"=" + write.if_version
                name = key.partition and well_formed(key.name)
                arguments += kind, condition, string or b"", math.ceil(ttl * 1000), name
                strings[-1].append(string)
        return keys, arguments, strings

    def _outcome(self, strings: list[bytes | None], reply: list[Any]) -> Outcome:
        if not reply[0]:
            return Outcome(False, [*map(self._record, reply[1:])])
        records = [
            self._record(string[:VERSION_BYTES] + count if string and count else string)
            for string, count in zip(strings, reply[1:], strict=True)
        ]
        return Outcome(True, records)

    def _using(self, work: Callable[..., T], *arguments: object) -> T:
        connection = self._pool.borrow()
        try:
            return work(connection, *arguments)
        except redis.RedisError as error:
            # Not its text, which may repeat a password or a value.
            is_refused = isinstance(error, redis.exceptions.NoPermissionError)
            raise (StoreRefusedError if is_refused else TransportError)(
                f"could not use the keys {self.prefix}* in Redis ({type(error).__name__}); check "
                f"that it is up and has memory, and that the URL's user may run {self._commands} "
                "on them"
            ) from None
        finally:
            self._pool.give_back(connection)


def _independent(groups: Sequence[Group]) -> list[Put | Delete] | None:
    """The writes, if each is a group of its own that `swap.lua` can apply."""
    writes = [
        write
        for group in groups
        if len(group) == 1
        for write in group
        if not write.key.partition
        and (len(write.value) <= _SMALL if isinstance(write, Put) else isinstance(write, Delete))
    ]
    return writes if len(writes) == len(groups) else None  # type: ignore[return-value]


def _size(group: Group) -> int:
    # With 1 KiB for each write, a batch of large groups also ends at about a thousand writes.
    return sum([1024 + len(write.value) if isinstance(write, Put) else 1024 for write in group])
