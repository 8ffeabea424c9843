"""Takes one delivery through the policy and its handler, and tells those who want to know."""

import threading
from collections.abc import Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Any

from babelqueue.exceptions import BabelQueueError
from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.hooks import Hooks
from babelqueue.worker.policy import Policy, text_of
from babelqueue.worker.reporting import WaitingRetries, report, summary_of
from babelqueue.worker.routes import Call, Postpone, current_call, is_unfinished
from babelqueue.worker.throttle import Breaker
from babelqueue.worker.watchdog import CANCELLATION_GRACE, Watchdog, timeout_error, within

_ACK = Action.ACK
_EVENTS = {Action.RETRY: "retried", Action.DEAD_LETTER: "dead"}


class Dispatcher:
    def __init__(
        self,
        policy: Policy,
        holdings: Holdings,
        hooks: Hooks,
        breaker: Breaker | None = None,
        watchdog: Watchdog | None = None,
        waiting: WaitingRetries | None = None,
    ) -> None:
        self._watchdog = watchdog
        self._waiting = waiting
        self._policy = policy
        self._holdings = holdings
        self._hooks = hooks
        self._breaker = breaker

    def run(self, delivery: Delivery, wait_for: Callable[[Awaitable[Any]], None]) -> Settlement:
        call = self.begin(delivery)
        if isinstance(call, Settlement):
            return call
        if call.route.at_most_once and (refused := self._acknowledge_first(call)):
            return refused
        observer = self._hooks.observer
        watch = observer.handling(self._policy.queue, call) if observer else None
        token = current_call.set(call)
        try:
            if call.route.timeout:
                self._guard(call, call.route.timeout)
            result = call.start()
            if result is not None and is_unfinished(result):
                timeout = call.route.timeout
                wait_for(self._cancellable(call, timeout, result) if timeout else result)
        except BaseException as error:
            if watch:
                watch.failed(error)
            return self.failed(call, error)
        finally:
            current_call.reset(token)
            if watch:
                watch.end()
        return self.succeeded(call)

    async def run_on_loop(
        self,
        delivery: Delivery,
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
        abandoned: Callable[[], bool],
    ) -> Settlement:
        call = self.begin(delivery)
        if isinstance(call, Settlement):
            return call
        if call.route.at_most_once:
            refused: Settlement | None = await in_thread(partial(self._acknowledge_first, call))
            if refused:
                return refused
        observer = self._hooks.observer
        watch = observer.handling(self._policy.queue, call) if observer else None
        token = current_call.set(call)
        try:
            if timeout := call.route.timeout:
                self._guard(call, timeout + CANCELLATION_GRACE * call.route.is_async)
            result = call.start() if call.route.is_async else await in_thread(call.start)
            if timeout and is_unfinished(result):
                result = self._cancellable(call, timeout, result)
            while result is not None and is_unfinished(result):
                result = await result
        except BaseException as error:
            if watch:
                watch.failed(error)
            if abandoned():
                raise
            return self.failed(call, error)
        finally:
            current_call.reset(token)
            if watch:
                watch.end()
        return self.succeeded(call)

    def begin(self, delivery: Delivery) -> Call | Settlement:
        if self._breaker and self._breaker.is_pausing():
            return Settlement(Action.RELEASE, delivery)
        call = self._policy.admit(delivery)
        if self._hooks.observer:
            self._hooks.observer.delivered(self._policy.queue, call)
        if isinstance(call, Settlement):
            return self._announce(call) if call.error else call
        if call.envelope.attempts and self._waiting:
            self._waiting.came_back(call.envelope.meta.get("id") or "")
        call.holdings = self._holdings
        return call

    def succeeded(self, call: Call) -> Settlement:
        if call.route.timeout and self._watchdog:
            self._watchdog.unwatch(call.delivery)
        settlement = Settlement(_ACK, call.delivery)
        if self._breaker:
            self._breaker.succeeded()
        if "succeeded" in self._hooks.listeners:
            self._hooks.fire("succeeded", self._policy.queue, summary_of(settlement))
        return settlement

    def failed(self, call: Call, error: BaseException) -> Settlement:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and on_main_thread:
            raise error
        if call.route.timeout and self._watchdog:
            self._watchdog.unwatch(call.delivery)
        error.with_traceback(_from_the_handler_on(error.__traceback__))
        return self._conclude(call, error)

    def _acknowledge_first(self, call: Call) -> Settlement | None:
        """None once the broker has confirmed it. A message that its handler cannot have is kept."""
        try:
            call.route.try_payload(call)
        except BabelQueueError as error:
            return self._conclude(call, error)
        except Exception:
            pass  # From the user's own code. It comes again, where its text can be withheld.
        try:
            call.acknowledge_first()
        except Postpone as error:
            return self._conclude(call, error)
        return None

    def _guard(self, call: Call, seconds: float) -> None:
        def fail() -> Settlement:
            return self._conclude(call, timeout_error(call.route.timeout or 0))

        if self._watchdog:
            self._watchdog.watch(call.delivery, seconds, fail)

    def _cancellable(self, call: Call, timeout: float, running: Awaitable[Any]) -> Awaitable[Any]:
        """Cancel `running` at the call's deadline. Until now only the watchdog could end it."""
        if call.route.is_async or not self._watchdog:
            return within(timeout, timeout, running)
        return within(self._watchdog.extend(call.delivery, CANCELLATION_GRACE), timeout, running)

    def _conclude(self, call: Call, error: BaseException) -> Settlement:
        breaker, was_open = self._breaker, False
        if breaker and not self._policy.blames_the_message(call, error):
            was_open = breaker.is_open
            breaker.failed()
        if call.is_settled:
            why = f"it was acknowledged before it failed: {text_of(error)}"
            settlement = Settlement(_ACK, call.delivery, error=why)
        elif breaker and was_open and (wait := breaker.excuse(call.delivery.body)) is not None:
            why = f"the circuit breaker is open: {text_of(error)}"
            settlement = Settlement(Action.RELEASE, call.delivery, None, wait, why)
        else:
            settlement = self._policy.conclude(call, error)
        return self._announce(settlement, error)

    def _announce(self, settlement: Settlement, error: BaseException | None = None) -> Settlement:
        queue, event = self._policy.queue, _EVENTS.get(settlement.action, "")
        report(queue, settlement, error)
        if self._waiting and settlement.action is Action.RETRY:
            self._waiting.add(summary_of(settlement).id, settlement.delay)
        if event in self._hooks.listeners:
            summary = summary_of(settlement)
            self._hooks.fire(event, queue, summary, settlement.error, error, settlement.delay)
        return settlement


def _from_the_handler_on(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames
