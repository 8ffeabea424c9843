"""Runs several things side by side, each in a process of its own."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

# A child needs nothing pickled, and the parent has no threads.
_FORK = multiprocessing.get_context("fork")


class Task(NamedTuple):
    slots: int
    function: Callable[[], object]


def side_by_side(tasks, slots):
    """Yields each task's position and result as it ends. One whose process died has None.

    Tasks start in order, but one that does not fit yet lets smaller ones pass. One that needs
    more than all the slots runs alone.
    """
    waiting, running = dict(enumerate(tasks)), {}
    try:
        while waiting or running:
            for at, task in list(waiting.items()):
                taken = sum(tasks[other].slots for other, _ in running.values())
                if not running or taken + task.slots <= slots:
                    result, process = _start(waiting.pop(at).function)
                    running[result] = at, process
            for result in wait(running):
                value = _receive(result)
                at, process = running.pop(result)
                process.join()
                yield at, value
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()


def _start(function):
    reader, writer = _FORK.Pipe(duplex=False)
    with writer:
        process = _FORK.Process(target=_work, args=(function, writer))
        process.start()
    return reader, process


def _work(function, writer):
    # One interruption, from the parent, so that no second one cuts the stopping of servers short.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        writer.send(function())


def _receive(reader):
    with reader, suppress(EOFError):
        return reader.recv()
