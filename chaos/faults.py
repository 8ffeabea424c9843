"""The faults that are injected into the processes, the broker and the network."""

import random
import signal
import threading
import time
from contextlib import contextmanager
from itertools import cycle, islice

from msgspec import Struct

ON_PROCESSES = ("kill", "freeze", "kill_producer", "kill", "freeze_producer", "kill")
ON_SERVERS = ("crash", "cut", "restart", "silence", "cut", "refuse")
ON_STORES = ("crash_store", "cut_store", "freeze_store")
"""For a state store that is not the broker. Each strikes one of its nodes."""


class Fault(Struct):
    kind: str
    victims: dict[str, int]
    """The processes that it can interrupt, each with how many messages that may repeat."""
    start: float
    end: float


class Faults:
    """Each fault is a method. Its `draw`, from 0 to 1, picks its victim and its length."""

    def __init__(self, setup, producers, consumers):
        self.history = []
        self._setup, self._producers, self._consumers = setup, producers, consumers
        self._everyone = producers + consumers
        # A refusal is set up through the broker, which must be reachable for that.
        self._broker_fault_lock = threading.Lock()
        self._store_fault_lock = threading.Lock()

    def plan(self, count, seed):
        """For each fault: its method, its draw, and whether it follows the last one at once."""
        rng = random.Random(seed)
        kinds = list(islice(cycle(self._setup.faults), count))
        rng.shuffle(kinds)
        return [(getattr(self, kind), rng.random(), rng.random() < 0.3) for kind in kinds]

    def kill(self, draw):
        self._kill("kill", _pick(self._consumers, draw))

    def kill_producer(self, draw):
        self._kill("kill producer", _pick(self._producers, draw))

    def freeze(self, draw):
        self._freeze("freeze", _pick(self._consumers, draw), draw)

    def freeze_producer(self, draw):
        self._freeze("freeze producer", _pick(self._producers, draw), draw)

    def cut(self, draw):
        with self._broker_fault_lock, self._recording("cut", self._everyone):
            self._setup.proxy.cut()

    def silence(self, draw):
        with self._broker_fault_lock, self._recording("silence", self._everyone):
            self._setup.proxy.silence()
            time.sleep(self._setup.lease * draw)
            self._setup.proxy.restore()

    def restart(self, draw):
        with self._broker_fault_lock, self._recording("restart", self._everyone):
            self._setup.restart()

    def crash(self, draw):
        with self._broker_fault_lock, self._recording("crash", self._everyone):
            self._setup.server.kill()
            self._setup.server.start()

    def end_sessions(self, draw):
        with self._broker_fault_lock, self._recording("end sessions", self._everyone):
            self._setup.end_sessions()

    def refuse(self, draw):
        """Dead-letter writes fail. It has no victims, since by itself it must cause no repeat."""
        with self._broker_fault_lock, self._recording("refuse", []):  # noqa: SIM117
            with self._setup.refusing_dead_letters():
                time.sleep(self._setup.lease * (0.5 + draw))

    def crash_store(self, draw):
        with self._on_store_node("crash store", draw) as node:
            node.kill()
            node.start()

    def cut_store(self, draw):
        with self._on_store_node("cut store", draw) as node:
            node.client.client_kill_filter(_type="normal")

    def freeze_store(self, draw):
        with self._on_store_node("freeze store", draw) as node:
            self._stop_for_a_while(node.process, draw)

    @contextmanager
    def _on_store_node(self, kind, draw):
        with self._store_fault_lock, self._recording(kind, self._everyone):
            yield _pick(self._setup.store_nodes, draw)

    def _kill(self, kind, process):
        with process.fault_lock, self._recording(kind, [process]):
            process.kill()
            process.start()

    def _freeze(self, kind, process, draw):
        # Without a server, a frozen process may hold the lock that every other one needs.
        victims = [process] if self._setup.kind.server else self._everyone
        with process.fault_lock, self._recording(kind, victims):
            self._stop_for_a_while(process.child, draw)

    def _stop_for_a_while(self, child, draw):
        child.send_signal(signal.SIGSTOP)
        time.sleep(self._setup.lease * (0.5 + 2.5 * (draw * 100 % 1)))
        child.send_signal(signal.SIGCONT)

    @contextmanager
    def _recording(self, kind, processes):
        start = time.time()
        victims = {process.identity: process.may_repeat for process in processes}
        starts = [(process, len(process.identities)) for process in processes]
        yield
        if not kind.startswith("kill"):  # Each process that started meanwhile is hit too.
            victims |= {new: each.may_repeat for each, at in starts for new in each.identities[at:]}
        self.history.append(Fault(kind, victims, start, time.time()))


def _pick(processes, draw):
    return processes[int(draw * len(processes))]
