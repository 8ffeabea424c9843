"""One run of a worker: a pump for each queue, feeding one set of lanes."""

import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from babelqueue.exceptions import ConfigurationError, HandlerTimeoutError
from babelqueue.transports.base import Transport
from babelqueue.transports.messages import Action, Settlement
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.hooks import Hooks
from babelqueue.worker.policy import Policy
from babelqueue.worker.pump import Pump
from babelqueue.worker.reporting import WaitingRetries
from babelqueue.worker.settings import Settings
from babelqueue.worker.shutdown import EXIT_GRACE, Shutdown, exit_overdue
from babelqueue.worker.thread_lanes import ThreadLanes
from babelqueue.worker.throttle import Breaker
from babelqueue.worker.tray import KeyedTray, Tray
from babelqueue.worker.watchdog import Watchdog
from babelqueue.worker.window import Window

log = logging.getLogger("babelqueue.worker")


class Worker:
    def __init__(
        self,
        transport: Transport,
        policies: Sequence[Policy],
        settings: Settings,
        hooks: Hooks,
        max_messages: int | None,
        idle_timeout: float | None,
    ) -> None:
        _refuse_green_threads()
        self._transport = transport
        breaker = Breaker.of(settings)
        self._holdings = [
            Holdings(transport, policy.queue, lambda: self._shutdown.requested)
            for policy in policies
        ]
        tray = KeyedTray if transport.traits.keys else Tray
        self._watchdogs = [Watchdog(partial(self._on_stuck, at)) for at in range(len(policies))]
        self._waiting = [
            None if idle_timeout is None else WaitingRetries(policy.queue) for policy in policies
        ]
        self._trays = [
            tray(Dispatcher(policy, holdings, hooks, breaker, watchdog, waiting))
            for policy, holdings, watchdog, waiting in zip(
                policies, self._holdings, self._watchdogs, self._waiting, strict=True
            )
        ]
        self.pumps: list[Pump] = []
        self._concurrency = settings.concurrency
        self._idle_timeout = idle_timeout
        quota = math.inf if max_messages is None else max_messages
        self._window = Window(self._trays, settings, breaker, quota)
        self._shutdown = Shutdown(self._trays, settings.shutdown_timeout)

    def run(self, handle_signals: bool) -> int:
        lanes = ThreadLanes(self._concurrency, self._window, self._shutdown.fail)
        with self._shutdown.on_signals(handle_signals), self._pumping(lanes.offer, lanes.close):
            lanes.run()
        return self._result()

    def run_on_new_loop(self, handle_signals: bool) -> int:
        import asyncio  # slow, so only for apps that use it

        from babelqueue.worker.bridges import run_to_the_end

        if asyncio._get_running_loop():
            raise ConfigurationError("an event loop is running; use `await app.serve()` there")
        return run_to_the_end(self.serve(handle_signals))

    async def serve(self, handle_signals: bool) -> int:
        from babelqueue.worker.loop_lanes import LoopLanes

        lanes = LoopLanes(self._concurrency, self._window, self._shutdown.fail)
        with self._shutdown.on_signals(handle_signals), self._pumping(lanes.offer, lanes.close):
            await lanes.run(self.stop)
        return self._result()

    def stop(self) -> None:
        self._shutdown.request()

    def _report_risks(self) -> None:
        for risk in self._transport.admin.risks():
            log.warning("%s", risk)

    def _on_stuck(self, position: int, settlement: Settlement) -> None:
        self._shutdown.fail(
            HandlerTimeoutError(
                "the worker ended, because a handler ran past its timeout and cannot be stopped"
            )
        )
        tray = self._trays[position]
        if follower := tray.finish(settlement):
            tray.finish(Settlement(Action.RELEASE, follower))

    @contextmanager
    def _pumping(
        self, offer: Callable[[Tray, int], None], on_done: Callable[[], None]
    ) -> Iterator[None]:
        self.pumps = pumps = [
            Pump(holdings, tray, self._window, self._shutdown, offer, self._idle_timeout)
            for holdings, tray in zip(self._holdings, self._trays, strict=True)
        ]
        all_done = threading.Barrier(len(pumps), action=on_done)
        lanes_ended = threading.Event()

        def pump_until_done(pump: Pump) -> None:
            pump.run()
            all_done.wait()
            is_stuck = isinstance(self._shutdown.error, HandlerTimeoutError)
            if is_stuck and not lanes_ended.wait(EXIT_GRACE):
                exit_overdue()  # it is on the thread that would have raised

        threads = [
            threading.Thread(
                target=pump_until_done, args=[pump], name="babelqueue-pump", daemon=True
            )
            for pump in pumps
        ]
        try:
            # On a thread, so that a broker that is away cannot delay the start or a stop.
            threading.Thread(target=self._report_risks, daemon=True).start()
            for thread in threads:
                thread.start()
            yield
        finally:
            # If the lanes were interrupted, nothing will finish: release what is held now.
            self._shutdown.request(timeout=0)
            lanes_ended.set()
            for watchdog in self._watchdogs:
                watchdog.close()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(EXIT_GRACE)

    def _result(self) -> int:
        for waiting in filter(None, self._waiting):
            waiting.report()
        if self._shutdown.error:
            raise self._shutdown.error
        return self._window.deliveries


def _refuse_green_threads() -> None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    by_gevent = gevent and gevent.is_module_patched("threading")
    if by_gevent or (eventlet and eventlet.is_monkey_patched("thread")):
        raise ConfigurationError(
            f"{'gevent' if by_gevent else 'eventlet'} has patched this process, so a busy handler "
            "would keep its lease from being renewed, and run twice; start the worker in a process "
            "that is not patched. Publishing works in this one"
        )
