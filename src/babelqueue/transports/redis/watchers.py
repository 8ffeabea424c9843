"""Tells an idle consumer when its queue is worth another `reserve`.

Redis can block on a list without taking from it only with BLMOVE, which occupies a connection for
each list. So a transport's first few queues block, and one thread polls all the others together.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from queue import Empty, SimpleQueue
from weakref import WeakSet

import redis

from babelqueue.backends.redis.connections import Argument, Connection, DirectConnection, readable
from babelqueue.backends.redis.routing import is_rerouted
from babelqueue.core.batching import batches
from babelqueue.core.forks import reset_after_fork
from babelqueue.transports.redis.layouts import Keys
from babelqueue.transports.redis.scripts import BATCH_MESSAGES
from babelqueue.transports.redis.settings import Settings

MAX_BLOCKING_QUEUES = 16
_SHORTEST_POLL_INTERVAL = 0.1
_QUEUES_POLLED_A_SECOND = 2000
_POLLED_AFTER_WAIT = 5.0
"""Seconds for which a queue is still polled after its consumer last waited."""
_LOOK_AHEAD = 0.1
"""A poll also reports delayed messages that are due up to this long after the next poll."""


class Watcher(ABC):
    @property
    @abstractmethod
    def latency(self) -> float:
        """Seconds that a new message may take to end a `wait`."""

    @abstractmethod
    def wait(self, seconds: float) -> bool:
        """True as soon as the queue may have work. Watching goes on between calls."""

    @abstractmethod
    def close(self) -> None: ...


class Watchers:
    """Gives each of a transport's consumers its watcher. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reset()
        reset_after_fork(self._reset)

    def watch(self, keys: Keys) -> Watcher:
        with self._lock:
            if sum(not each.is_closed for each in self._blocking) >= MAX_BLOCKING_QUEUES:
                return _PolledWatcher(self._poller, keys, self._settings.layout.slot(keys.ready))
            self._blocking.add(watcher := _BlockingWatcher(self._settings, keys))
            return watcher

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._blocking: WeakSet[_BlockingWatcher] = WeakSet()
        self._poller = _Poller(self._settings)


class _BlockingWatcher(Watcher):
    """Blocks on the ready list, and on the list that announces messages with short delays.

    Nothing announces expired leases or what Laravel delays. Both fall due on whole seconds, so it
    also polls at the start of each second.
    """

    latency = 0.02

    def __init__(self, settings: Settings, keys: Keys) -> None:
        self.is_closed = False
        self._settings = settings
        self._keys = keys
        self._connections = {key: settings.connect() for key in (keys.ready, keys.delayed_notify)}
        self._blocked: dict[str, DirectConnection] = {}
        self._poll_at = 0.0

    def wait(self, seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        try:
            while True:
                self._block()
                pause = min(give_up, self._poll_at) - time.monotonic()
                if self._receive(max(pause, 0)):
                    return True
                if time.monotonic() >= self._poll_at and self._poll():
                    return True
                if time.monotonic() >= give_up:
                    return False
        except redis.RedisError as error:
            self._disconnect()
            if is_rerouted(error):
                return True  # The reserve that follows finds the right server.
            raise

    def close(self) -> None:
        self.is_closed = True
        self._disconnect()

    def _block(self) -> None:
        for key, connection in self._connections.items():
            if key not in self._blocked or not self._blocked[key].unread_replies:
                # Redis checks timeouts only ten times a second, so we time the wait on our socket.
                self._blocked[key] = connection.direct(key)
                self._blocked[key].send(("BLMOVE", key, key, "LEFT", "LEFT", 0))

    def _receive(self, seconds: float) -> bool:
        try:
            answered = readable(self._blocked, seconds)
            for key in answered:
                self._blocked[key].receive()
            return bool(answered)
        except redis.ConnectionError:
            self._disconnect()
            return True  # The reserve that follows connects again, or reports why it cannot.

    def _poll(self) -> bool:
        settings, ready = self._settings, self._keys.ready
        with settings.shared.borrow(ready) as connection:
            script, arguments = settings.layout.scripts.poll, _poll_arguments(settings, 1)
            microseconds, found = connection.run(script, self._keys[:3], *arguments)
        self._poll_at = time.monotonic() + 1 - int(microseconds) / 1e6
        if self._blocked[ready] is not self._connections[ready].direct(ready):
            self._disconnect()  # After a failover, a replaced primary keeps its clients blocked.
        return bool(found)

    def _disconnect(self) -> None:
        self._blocked = {}
        for connection in self._connections.values():
            connection.close()


class _PolledWatcher(Watcher):
    def __init__(self, poller: "_Poller", keys: Keys, slot: int) -> None:
        self.keys = keys
        self.slot = slot
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.wanted_until = 0.0
        """When polling for it ends, unless it waits again."""
        self._poller = poller
        self._is_registered = False

    @property
    def latency(self) -> float:
        return self._poller.interval()

    def wait(self, seconds: float) -> bool:
        self.wanted_until = time.monotonic() + seconds + _POLLED_AFTER_WAIT
        if not self._is_registered:
            self._poller.add(self)
            self._is_registered = True
        try:
            self.wakeups.get(timeout=seconds)
        except Empty:
            return False
        self._is_registered = False
        return True

    def close(self) -> None:
        self._poller.wake([self])


class _Poller:
    """A thread that runs while any watcher is registered. Waking a watcher unregisters it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._watchers: set[_PolledWatcher] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def interval(self) -> float:
        return max(len(self._watchers) / _QUEUES_POLLED_A_SECOND, _SHORTEST_POLL_INTERVAL)

    def add(self, watcher: _PolledWatcher) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="babelqueue-poller", daemon=True).start()
                self._is_running = True
            self._watchers.add(watcher)

    def wake(self, watchers: Sequence[_PolledWatcher]) -> None:
        with self._lock:
            for watcher in self._watchers.intersection(watchers):
                self._watchers.remove(watcher)
                watcher.wakeups.put(None)

    def _run(self) -> None:
        with closing(self._settings.connect()) as connection:
            while True:
                time.sleep(self.interval())
                with self._lock:
                    if not (watchers := list(self._watchers)):
                        self._is_running = False
                        return
                now = time.monotonic()
                self.wake([each for each in watchers if each.wanted_until < now])
                by_server = defaultdict(list)
                for watcher in watchers:
                    by_server[connection.node_of(watcher.keys.ready)].append(watcher)
                for on_one_server in by_server.values():
                    try:
                        self._poll(connection, on_one_server)
                    except Exception:
                        connection.close()
                        self.wake(on_one_server)  # Each consumer's reserve reports its own error.

    def _poll(self, connection: Connection, watchers: list[_PolledWatcher]) -> None:
        """One round trip. On a cluster it holds a script call for each slot."""
        by_slot: defaultdict[int, list[_PolledWatcher]] = defaultdict(list)
        for watcher in watchers:
            by_slot[watcher.slot].append(watcher)
        groups = [
            group
            for in_one_slot in by_slot.values()
            for group in batches(in_one_slot, lambda _: 0, BATCH_MESSAGES)
        ]
        replies = connection.run_many(
            self._settings.layout.scripts.poll,
            [[key for watcher in group for key in watcher.keys[:3]] for group in groups],
            *_poll_arguments(self._settings, self.interval()),
        )
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, redis.RedisError):
                self.wake(group)
            elif reply[1]:
                self.wake([group[position] for position in reply[1]])


def _poll_arguments(settings: Settings, interval: float) -> tuple[Argument, ...]:
    now = settings.clock() if settings.clock else ""
    return now, interval + _LOOK_AHEAD, int(settings.recovers_expired)
