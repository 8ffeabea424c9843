"""One run of a worker: a pump for each queue, feeding one executor."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Settlement
from babelqueue.core.middleware import CatchUp, Chain
from babelqueue.core.signals import EXIT_GRACE, exit_overdue, stop_on_signals
from babelqueue.exceptions import ConfigurationError, HandlerTimeoutError
from babelqueue.transports.base import Transport
from babelqueue.transports.session import Session
from babelqueue.worker.buffer import Buffer, KeyedBuffer
from babelqueue.worker.capacity import Capacity
from babelqueue.worker.crash_counts import StoreGetter
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.events import EventThreads
from babelqueue.worker.executor import Executor
from babelqueue.worker.gates import CircuitBreaker, Gate, Quota, RateLimiter
from babelqueue.worker.isolation import Isolation
from babelqueue.worker.lifespan import Manager, entered
from babelqueue.worker.monitoring.heartbeat import Heartbeat
from babelqueue.worker.pauses import Pauses
from babelqueue.worker.policy import Policy
from babelqueue.worker.prefetch import Prefetch
from babelqueue.worker.pump import Pump, Shared
from babelqueue.worker.queue_order import Order, QueueOrder
from babelqueue.worker.reporting import WaitingRetries
from babelqueue.worker.settings import Settings
from babelqueue.worker.shutdown import IdleTimer, Shutdown
from babelqueue.worker.thread_executor import ThreadExecutor
from babelqueue.worker.timeouts import Watchdog

log = logging.getLogger("babelqueue.worker")

Offer = Callable[[Buffer, int], None]

_STOP_CHECK = 0.1


class Worker:
    def __init__(
        self,
        transport: Transport,
        policies: Sequence[Policy],
        settings: Settings,
        middleware: Chain,
        store: StoreGetter,
        max_messages: int | None = None,
        idle_timeout: float | None = None,
        order: Order = None,
        clock: Callable[[], float] = time.monotonic,
        alongside: Callable[[], AbstractContextManager[CatchUp]] = nullcontext,
        upkeep: Callable[[], None] = lambda: None,
    ) -> None:
        _refuse_green_threads()
        self.pumps: list[Pump] = []
        self.has_started = False
        self._alongside = alongside
        """Entered for the length of the run."""
        self._transport = transport
        self._middleware = middleware
        self._concurrency = concurrency = settings.concurrency
        self._shutdown = shutdown = Shutdown(settings.shutdown_timeout, self._wake_pumps, clock)
        self._watchdog = Watchdog(self._on_stuck)
        events = EventThreads(middleware, concurrency, clock)
        gates: list[Gate] = [events]
        breaker = None
        if settings.rate_limit:
            gates.append(RateLimiter(settings.rate_limit, clock))
        if settings.breaker_failures:
            breaker = CircuitBreaker(settings.breaker_failures, settings.breaker_pause, clock)
            gates.append(breaker)
        # Deliveries that waited behind a key start together later, which would pass a rate limit.
        prefetch = Prefetch(concurrency, len(policies) or 1, not settings.rate_limit, clock)
        quota = Quota(math.inf if max_messages is None else max_messages)
        self.capacity = capacity = Capacity(prefetch, Isolation(concurrency), quota, gates, clock)
        idle_timer = None if idle_timeout is None else IdleTimer(idle_timeout, len(policies), clock)
        queues = [policy.queue for policy in policies]
        self._shared = Shared(
            len(queues),
            capacity,
            shutdown,
            idle_timer,
            events,
            store,
            Pauses(store, self._wake_pumps, clock),
            QueueOrder(order, queues, lambda queue: self._buffers[queue].wake(), clock)
            if order and len(queues) > 1
            else None,
            clock,
        )
        self._waiting = {each.queue: WaitingRetries(each.queue) for each in policies if idle_timer}
        has_keys = Feature.ORDERED_KEYS in transport.traits.features
        self._buffers = {
            policy.queue: (KeyedBuffer if has_keys else Buffer)(
                Dispatcher(
                    policy,
                    Session(transport, policy.queue, lambda: shutdown.requested, clock),
                    middleware,
                    breaker=breaker,
                    watchdog=self._watchdog,
                    waiting=self._waiting.get(policy.queue),
                    post_event=events.post,
                )
            )
            for policy in policies
        }
        self.pace = prefetch.pace
        self._heartbeat = Heartbeat(
            {policy.queue: policy.dead_letter_queue for policy in policies},
            {queue: buffer.counts for queue, buffer in self._buffers.items()},
            concurrency,
            is_finite=idle_timer is not None,
            upkeep=upkeep,
        )
        self._slots = self._heartbeat.slots

    def run(self, lifespan: Manager, needs_loop: bool, handle_signals: bool) -> int:
        if not isinstance(lifespan, AbstractContextManager):
            return _on_new_loop(partial(self.serve, lifespan, handle_signals))
        with lifespan as resources:
            if needs_loop:
                return _on_new_loop(partial(self.serve, nullcontext(resources), handle_signals))
            executor = ThreadExecutor(
                self._concurrency, self.pace, self._slots, self._shutdown.fail
            )
            with self._running(executor, resources, handle_signals):
                executor.run()
        return self._result()

    async def serve(self, lifespan: Manager, handle_signals: bool) -> int:
        from babelqueue.worker.async_executor import AsyncExecutor

        async with entered(lifespan) as resources:
            executor = AsyncExecutor(self._concurrency, self.pace, self._slots, self._shutdown.fail)
            with self._running(executor, resources, handle_signals):
                await executor.run(self.stop)
        return self._result()

    def stop(self, is_blameless: bool = True) -> None:
        self._shutdown.request(is_blameless=is_blameless)

    def make_pumps(self, offer: Offer) -> list[Pump]:
        self.pumps = [
            Pump(buffer.dispatcher.session, buffer, self._shared, offer)
            for buffer in self._buffers.values()
        ]
        return self.pumps

    @contextmanager
    def _running(
        self, executor: Executor, resources: object, handle_signals: bool
    ) -> Iterator[None]:
        executor_ended = threading.Event()

        def finish() -> None:
            self._shared.events.wait(max(self._shutdown.time_left(), EXIT_GRACE / 4))
            executor.close()
            is_stuck = isinstance(self._shutdown.error, HandlerTimeoutError)
            if is_stuck and not executor_ended.wait(EXIT_GRACE):
                exit_overdue()  # The stuck handler is on the thread of `run`, so that cannot raise.

        def catch_up() -> None:
            """On the pumps' threads, since the caller's may be running an event loop."""
            for wait in filter(None, catch_ups if self._shared.idle_timer else ()):
                wait()

        def pump_until_done(pump: Pump) -> None:
            catch_up()
            pump.run()
            all_done.wait()

        def wait_for_stop() -> None:
            """For a worker without queues. It polls, since a signal handler may take no lock."""
            catch_up()
            while not (self._shutdown.requested or self._shared.idle_timer):
                time.sleep(_STOP_CHECK)
            finish()

        for buffer in self._buffers.values():
            buffer.dispatcher.policy.scope.resources = resources
        pumps, pauses = self.make_pumps(executor.offer), self._shared.pauses
        all_done = threading.Barrier(max(len(pumps), 1), action=finish)
        threads = [_thread("pump", pump_until_done, pump) for pump in pumps]
        threads = threads or [_thread("idle", wait_for_stop)]
        with ExitStack() as stack:
            stack.callback(self._middleware.stop)
            stack.callback(pauses.close)
            self.has_started = True
            companions = *self._middleware.running, self._alongside
            catch_ups = [stack.enter_context(running()) for running in companions]
            stack.enter_context(stop_on_signals(self.stop, self._shutdown.timeout, handle_signals))
            if store := self._shared.store():
                stack.enter_context(self._heartbeat.beating(store))
            try:
                # On a thread, so that a broker that is away cannot delay the start or a stop.
                _thread("risks", self._report_risks).start()
                for thread in [_thread("pauses", pauses.read_until_closed), *threads]:
                    thread.start()
                yield
            finally:
                # If the executor was interrupted, nothing will finish: release what is held now.
                self._shutdown.request(timeout=0)
                executor_ended.set()
                self._watchdog.close()
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join(EXIT_GRACE)

    def _wake_pumps(self) -> None:
        for buffer in self._buffers.values():
            buffer.wake()

    def _report_risks(self) -> None:
        for risk in self._transport.admin.risks():
            log.warning("%s", risk)

    def _on_stuck(self, queue: str, settlement: Settlement) -> None:
        self._shutdown.fail(
            HandlerTimeoutError(
                "the worker ended, because a handler ran past its timeout and cannot be stopped"
            )
        )
        buffer = self._buffers[queue]
        buffer.counts.ended_elsewhere(settlement)
        if next_of_its_key := buffer.finish(settlement):
            buffer.finish(Settlement(Action.RELEASE, next_of_its_key))

    def _result(self) -> int:
        for waiting in self._waiting.values():
            waiting.report()
        if self._shutdown.error:
            raise self._shutdown.error
        return self.capacity.deliveries


def _on_new_loop(serve: Callable[[], Coroutine[Any, Any, int]]) -> int:
    import asyncio  # slow, so only for apps that use it

    from babelqueue.worker.event_loops import run_to_the_end

    if asyncio._get_running_loop():
        raise ConfigurationError("an event loop is running; use `await app.serve()` there")
    return run_to_the_end(serve())


def _thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    return threading.Thread(target=target, args=arguments, name=f"babelqueue-{name}", daemon=True)


def _refuse_green_threads() -> None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    by_gevent = gevent and gevent.is_module_patched("threading")
    if by_gevent or (eventlet and eventlet.is_monkey_patched("thread")):
        raise ConfigurationError(
            f"{'gevent' if by_gevent else 'eventlet'} has patched this process, so a busy handler "
            "would keep its lease from being renewed, and run twice; start the worker in a process "
            "that is not patched. Publishing works in this one"
        )
