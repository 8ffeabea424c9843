"""Runs the handlers of an app that has `async def` ones: as tasks on one event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from time import monotonic

from babelqueue.core.context import Call
from babelqueue.core.messages import Action, Settlement
from babelqueue.core.signals import SIGNAL_CHECK
from babelqueue.core.threads import ThreadPool
from babelqueue.worker.buffer import Buffer
from babelqueue.worker.event_loops import run_call
from babelqueue.worker.executor import Executor
from babelqueue.worker.monitoring.activity import Slot
from babelqueue.worker.timeouts import AlreadyTimedOut

TIME_SLICE = 0.005
"""Handlers that never wait would keep the loop's other work waiting for a whole batch."""


class AsyncExecutor(Executor):
    def _prepare(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._offers: deque[Buffer] = deque()
        """A buffer is here once for each delivery that was added to it."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = asyncio.Event()
        self._serving = asyncio.current_task()
        self._threads = ThreadPool("babelqueue-handler", self._concurrency)

    def offer(self, buffer: Buffer, count: int) -> None:
        self._offers.extend([buffer] * count)
        self._loop.call_soon_threadsafe(self._add_tasks)

    async def run(self, stop: Callable[[], None]) -> None:
        """Returns after `close`. Cancelling it asks for a shutdown; doing so twice ends it."""
        try:
            self._keep_waking()
            await self._closed.wait()
        except asyncio.CancelledError:
            stop()
            await self._closed.wait()
            raise
        finally:
            self._closed.set()
            for task in self._tasks:
                task.cancel()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._closed.set)

    def _keep_waking(self) -> None:
        if not self._closed.is_set():
            self._loop.call_later(SIGNAL_CHECK, self._keep_waking)

    def _add_tasks(self) -> None:
        for _ in range(min(self._concurrency - len(self._tasks), len(self._offers))):
            self._tasks.add(self._loop.create_task(self._work()))

    def _is_abandoned(self) -> bool:
        """Whether the worker or the loop is ending, so that a cancellation is no failure."""
        tasks = (asyncio.current_task(), self._serving)
        return self._closed.is_set() or all(task and task.cancelling() for task in tasks)

    async def _work(self) -> None:
        record, threads, is_abandoned = self._pace.record, self._threads, self._is_abandoned
        pause_at = monotonic() + TIME_SLICE
        self._slots.add(slot := Slot())
        try:
            while self._offers:
                buffer = self._offers.popleft()
                delivery, dispatcher = buffer.take(), buffer.dispatcher
                while delivery is not None:
                    slot.started = started = monotonic()
                    try:
                        call = dispatcher.begin(delivery)
                        if isinstance(call, Call):
                            slot.call = call
                            outcome = await run_call(dispatcher, call, threads, is_abandoned)
                            slot.call = None
                            buffer.counts.ran(call, outcome, record(started))
                        else:
                            buffer.counts.ended_elsewhere(outcome := call)
                            record(started)
                    except AlreadyTimedOut:
                        return
                    except BaseException:
                        buffer.finish(Settlement(Action.RELEASE, delivery))
                        raise
                    delivery = buffer.finish(outcome)
                if monotonic() > pause_at:
                    await asyncio.sleep(0)
                    pause_at = monotonic() + TIME_SLICE
        except Exception as error:
            self._on_error(error)
        finally:
            self._slots.discard(slot)
            self._tasks.discard(asyncio.current_task())
