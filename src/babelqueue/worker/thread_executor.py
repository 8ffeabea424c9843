"""Runs plain handlers: on the calling thread at concurrency 1, and otherwise on daemon threads."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from babelqueue.core.context import Call
from babelqueue.core.messages import Action, Settlement
from babelqueue.core.signals import SIGNAL_CHECK
from babelqueue.worker.buffer import Buffer
from babelqueue.worker.executor import Executor
from babelqueue.worker.monitoring.activity import Slot
from babelqueue.worker.timeouts import AlreadyTimedOut

if TYPE_CHECKING:
    from babelqueue.worker.event_loops import BackgroundLoop


class ThreadExecutor(Executor):
    def _prepare(self) -> None:
        self._offers: SimpleQueue[Buffer | None] = SimpleQueue()
        """A buffer is here once for each delivery that was added to it."""
        self._closed = threading.Event()
        self._loop: BackgroundLoop | None = None
        self._loop_lock = threading.Lock()

    def offer(self, buffer: Buffer, count: int) -> None:
        for _ in range(count):
            self._offers.put(buffer)

    def run(self) -> None:
        """Returns after `close`."""
        try:
            if self._concurrency == 1:
                self._work_here()
                return
            for number in range(self._concurrency):
                name = f"babelqueue-handler-{number}"
                threading.Thread(target=self._work_or_report, name=name, daemon=True).start()
            while not self._closed.wait(SIGNAL_CHECK):
                pass
        finally:
            if self._loop:
                self._loop.close()

    def close(self) -> None:
        self._closed.set()
        for _ in range(self._concurrency):
            self._offers.put(None)

    def _work_here(self) -> None:
        slot = self._new_slot()
        while True:
            with suppress(Empty):
                return self._work(slot, partial(self._offers.get, True, SIGNAL_CHECK))

    def _work_or_report(self) -> None:
        try:
            self._work(self._new_slot(), self._offers.get)
        except BaseException as error:
            self._on_error(error)

    def _new_slot(self) -> Slot:
        self._slots.add(slot := Slot())
        return slot

    def _work(self, slot: Slot, next_offer: Callable[[], Buffer | None]) -> None:
        record, wait_for = self._pace.record, self._wait_for
        for buffer in iter(next_offer, None):
            delivery, dispatcher = buffer.take(), buffer.dispatcher
            while delivery is not None:
                slot.started = started = monotonic()
                try:
                    call = dispatcher.begin(delivery)
                    if isinstance(call, Call):
                        slot.call = call
                        outcome = dispatcher.run(call, wait_for)
                        slot.call = None
                        buffer.counts.ran(call, outcome, record(started))
                    else:
                        buffer.counts.ended_elsewhere(outcome := call)
                        record(started)
                except AlreadyTimedOut:
                    return
                except KeyboardInterrupt:
                    raise  # The run ends now, and gives this back with the rest, in order.
                except BaseException:
                    buffer.finish(Settlement(Action.RELEASE, delivery))
                    raise
                delivery = buffer.finish(outcome)

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        """For a plain function, such as a decorator's wrapper, that returned an awaitable."""
        from babelqueue.worker.event_loops import BackgroundLoop, wait_on  # asyncio is slow

        with self._loop_lock:
            self._loop = self._loop or BackgroundLoop()
        return wait_on(self._loop.loop, awaitable)
