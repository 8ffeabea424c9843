"""What is done to the processes, the broker and the network between them."""

import random
import signal
import threading
import time
from contextlib import contextmanager
from itertools import cycle, islice

from msgspec import Struct

ON_PROCESSES = ("kill", "freeze", "kill_producer", "kill", "freeze_producer", "kill")
ON_SERVERS = ("crash", "cut", "restart", "silence", "cut", "refuse")


class Fault(Struct):
    kind: str
    victims: dict[str, int]
    """The processes that it can interrupt, each with how many messages that may repeat."""
    start: float
    end: float


class Faults:
    """Each fault is a method. It takes a number from 0 to 1 that picks its victim and length."""

    def __init__(self, setup, producers, consumers):
        self.history = []
        self._setup, self._producers, self._consumers = setup, producers, consumers
        self._everyone = producers + consumers
        # A refusal is set up through the broker, which must be reachable for that.
        self._broker_in_fault = threading.Lock()

    def plan(self, count, seed):
        """For each fault: its method, its number, and whether it follows the last one at once."""
        chance = random.Random(seed)
        kinds = list(islice(cycle(self._setup.faults), count))
        chance.shuffle(kinds)
        return [(getattr(self, kind), chance.random(), chance.random() < 0.3) for kind in kinds]

    def kill(self, chance):
        self._kill("kill", _pick(self._consumers, chance))

    def kill_producer(self, chance):
        self._kill("kill producer", _pick(self._producers, chance))

    def freeze(self, chance):
        self._freeze("freeze", _pick(self._consumers, chance), chance)

    def freeze_producer(self, chance):
        self._freeze("freeze producer", _pick(self._producers, chance), chance)

    def cut(self, chance):
        with self._broker_in_fault, self._recording("cut", self._everyone):
            self._setup.proxy.cut()

    def silence(self, chance):
        with self._broker_in_fault, self._recording("silence", self._everyone):
            self._setup.proxy.silence()
            time.sleep(self._setup.lease * chance)
            self._setup.proxy.restore()

    def restart(self, chance):
        with self._broker_in_fault, self._recording("restart", self._everyone):
            self._setup.restart()

    def crash(self, chance):
        with self._broker_in_fault, self._recording("crash", self._everyone):
            self._setup.server.kill()
            self._setup.server.start()

    def refuse(self, chance):
        """Dead-letter writes fail. That alone may repeat nothing."""
        with self._broker_in_fault, self._recording("refuse", []):  # noqa: SIM117
            with self._setup.refusing_dead_letters():
                time.sleep(self._setup.lease * (0.5 + chance))

    def _kill(self, kind, process):
        with process.in_fault, self._recording(kind, [process]):
            process.kill()
            process.start()

    def _freeze(self, kind, process, chance):
        # Without a server, a frozen process may hold the lock that every other one needs.
        victims = [process] if self._setup.kind.server else self._everyone
        with process.in_fault, self._recording(kind, victims):
            process.child.send_signal(signal.SIGSTOP)
            time.sleep(self._setup.lease * (0.5 + 2.5 * (chance * 100 % 1)))
            process.child.send_signal(signal.SIGCONT)

    @contextmanager
    def _recording(self, kind, processes):
        start = time.time()
        victims = {process.identity: process.may_repeat for process in processes}
        yield
        if not kind.startswith("kill"):  # One that was started meanwhile is hit too.
            victims |= {process.identity: process.may_repeat for process in processes}
        self.history.append(Fault(kind, victims, start, time.time()))


def _pick(processes, chance):
    return processes[int(chance * len(processes))]
