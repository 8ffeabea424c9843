"""Lanes for apps with `async def` handlers: tasks on one event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from time import monotonic

from babelqueue.transports.messages import Action, Settlement
from babelqueue.worker.bridges import DaemonThreads, in_own_context
from babelqueue.worker.shutdown import SIGNAL_CHECK
from babelqueue.worker.tray import Tray
from babelqueue.worker.watchdog import LaneRetired
from babelqueue.worker.window import Window

TIME_SLICE = 0.005
"""Handlers that never wait would keep the loop's other work waiting for a whole batch."""


class LoopLanes:
    def __init__(
        self, concurrency: int, window: Window, on_error: Callable[[BaseException], None]
    ) -> None:
        self._concurrency = concurrency
        self._window = window
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._tickets: deque[Tray] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = asyncio.Event()
        self._serving = asyncio.current_task()
        self._threads = DaemonThreads()

    def offer(self, tray: Tray, count: int) -> None:
        self._tickets.extend([tray] * count)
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
            self._threads.close()
            for task in self._tasks:
                task.cancel()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._closed.set)

    def _keep_waking(self) -> None:
        if not self._closed.is_set():
            self._loop.call_later(SIGNAL_CHECK, self._keep_waking)

    def _add_tasks(self) -> None:
        for _ in range(min(self._concurrency - len(self._tasks), len(self._tickets))):
            self._tasks.add(self._loop.create_task(self._work()))

    def _abandoned(self) -> bool:
        """Whether the worker or the loop is ending, so that a cancellation is no failure."""
        tasks = (asyncio.current_task(), self._serving)
        return self._closed.is_set() or all(task and task.cancelling() for task in tasks)

    async def _work(self) -> None:
        record, in_thread, abandoned = self._window.record, self._threads.call, self._abandoned
        pause_at = monotonic() + TIME_SLICE
        try:
            while self._tickets:
                tray = self._tickets.popleft()
                delivery = tray.take()
                while delivery is not None:
                    started = monotonic()
                    try:
                        settlement = await in_own_context(
                            tray.dispatcher.run_on_loop(delivery, in_thread, abandoned)
                        )
                    except LaneRetired:
                        return
                    except BaseException:
                        tray.finish(Settlement(Action.RELEASE, delivery))
                        raise
                    record(started)
                    delivery = tray.finish(settlement)
                if monotonic() > pause_at:
                    await asyncio.sleep(0)
                    pause_at = monotonic() + TIME_SLICE
        except Exception as error:
            self._on_error(error)
        finally:
            self._tasks.discard(asyncio.current_task())
