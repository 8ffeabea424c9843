"""Takes one delivery through the policy, the middleware and its handler, to its settlement."""

import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from babelqueue.core.context import Call, Postpone, Skip, current_call
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.core.middleware import Chain
from babelqueue.core.signatures import is_unfinished
from babelqueue.core.steps import Run, Steps, in_thread, run_steps, run_steps_async
from babelqueue.envelope.records import text_of
from babelqueue.exceptions import BabelQueueError, Snooze
from babelqueue.transports.session import Session
from babelqueue.worker.gates import CircuitBreaker
from babelqueue.worker.policy import Policy
from babelqueue.worker.reporting import WaitingRetries, report
from babelqueue.worker.timeouts import (
    CANCELLATION_GRACE,
    AlreadyTimedOut,
    Watchdog,
    timeout_error,
    within,
)
from babelqueue.worker.tracebacks import TracebackQuota

WaitFor = Callable[[Awaitable[Any]], Any]
"""Blocks its thread until an awaitable has finished, and returns the result."""

_ACK = Action.ACK
_REPORTED = Exception("the handler's error has been logged, and was not kept")


class Dispatcher:
    """For one queue. Each call runs in its own copy of the context variables."""

    def __init__(
        self,
        policy: Policy,
        session: Session,
        middleware: Chain,
        *,
        breaker: CircuitBreaker | None = None,
        watchdog: Watchdog | None = None,
        waiting: WaitingRetries | None = None,
        post_event: Callable[[str, Sequence[Settlement]], None] | None = None,
    ) -> None:
        self.policy = policy
        self.session = session
        self.announce = partial(post_event or middleware.announce, session.queue)
        self._is_in_a_worker = post_event is not None
        self._middleware = middleware
        session.not_ready = self._not_ready
        self._breaker = breaker
        self._watchdog = watchdog
        self._waiting = waiting
        self._tracebacks = TracebackQuota()

    def begin(self, delivery: Delivery) -> Call | Settlement:
        """The call to make, or the settlement of a delivery that is not to run."""
        if self._breaker and self._breaker.is_pausing():
            return Settlement(Action.RELEASE, delivery)
        call = self.policy.admit(delivery, self.session)
        if delivery.extensions:
            self._middleware.prepare_for(delivery.extensions)
        if not isinstance(call, Call):  # `isinstance` is much faster when it matches.
            return self._report(call, None) if call.error else call
        if call.envelope.attempts and self._waiting:
            self._waiting.came_back(call.envelope.meta.get("id") or "")
        return call

    def run(self, call: Call, wait_for: WaitFor) -> Settlement:
        if call.route.is_async:
            settlement: Settlement = wait_for(self.run_async(call, lambda: False))
            return settlement
        return copy_context().run(self._run, call, wait_for)

    async def run_async(self, call: Call, is_abandoned: Callable[[], bool]) -> Settlement:
        """For an `async def` handler. The caller must provide the copy of the context."""
        current_call.set(call)
        route = call.route
        try:
            if self._middleware.handling or route.at_most_once:
                steps = self.steps(call, route.at_most_once)
                await run_steps_async(steps, partial(self._start_async, call))
            else:
                result = await self._start_async(call, call.envelope.data)
                while result is not None and is_unfinished(result):
                    result = await result
        except BaseException as error:
            if is_abandoned():
                raise
            return self.failed(call, error)
        return self.succeeded(call)

    def steps(self, call: Call, at_most_once: bool) -> Steps:
        innermost = partial(_acknowledge_and_run, call) if at_most_once else _just_run
        return self._middleware.steps(call, call.envelope.data, innermost)

    def succeeded(self, call: Call) -> Settlement:
        if self._breaker:
            self._breaker.succeeded()
        settlement = Settlement(_ACK, call.delivery)
        if self._middleware.concluded:
            self.note_outcome(settlement, call)
        if call.is_settled:
            self.announce([settlement])
        return settlement

    def failed(self, call: Call, error: BaseException) -> Settlement:
        if isinstance(error, AlreadyTimedOut) or (
            isinstance(error, KeyboardInterrupt)
            and threading.current_thread() is threading.main_thread()
        ):
            raise error
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("babelqueue."):
            frames = frames.tb_next  # A traceback should begin in the user's code.
        return self._conclude(call, error.with_traceback(frames))

    def note_outcome(self, settlement: Settlement, call: Call | None) -> None:
        for concluded in self._middleware.concluded:
            concluded(self.session.queue, settlement, call)

    def _not_ready(self, settlements: Sequence[Settlement]) -> list[Settlement]:
        waiting = self._middleware.not_ready(settlements)
        for settling in list(self.policy.scope.settling.values()):
            waiting += settling(settlements)
        return waiting

    def _run(self, call: Call, wait_for: WaitFor) -> Settlement:
        current_call.set(call)
        route = call.route
        try:
            if self._middleware.handling or route.at_most_once:
                run_steps(
                    self.steps(call, route.at_most_once), partial(self._start, call, wait_for)
                )
            else:
                self._start(call, wait_for, call.envelope.data)
        except BaseException as error:
            return self.failed(call, error)
        return self.succeeded(call)

    def _start(self, call: Call, wait_for: WaitFor, data: dict[str, Any]) -> Any:
        if not (timeout := call.route.timeout):
            result = call.start(data)
            is_done = result is None or not is_unfinished(result)
            return result if is_done else wait_for(_wrapped(call, result))
        deadline = time.monotonic() + timeout
        with self._watched(call, timeout):
            result = call.start(data)
        if not is_unfinished(result):
            return result
        return wait_for(_wrapped(call, self._finish(call, deadline, result)))

    def _start_async(self, call: Call, data: dict[str, Any]) -> Any:
        route = call.route
        if route.timeout:
            return self._start_async_with_timeout(call, route.timeout, data)
        if route.may_block:
            return in_thread(self._start_in_thread, call, data)
        return call.start(data)

    def _start_in_thread(self, call: Call, data: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            for around in self._middleware.in_thread:
                stack.enter_context(around())
            return call.start(data)

    async def _start_async_with_timeout(
        self, call: Call, timeout: float, data: dict[str, Any]
    ) -> Any:
        deadline = time.monotonic() + timeout
        with self._watched(call, timeout):
            if call.route.may_block:
                result = await in_thread(self._start_in_thread, call, data)
            else:
                result = call.start(data)
        return await self._finish(call, deadline, result) if is_unfinished(result) else result

    async def _finish(self, call: Call, deadline: float, running: Awaitable[Any]) -> Any:
        """An awaitable is cancelled at the deadline. The watchdog acts only if that fails."""
        left = deadline - time.monotonic()
        with self._watched(call, left + CANCELLATION_GRACE):
            return await within(left, call.route.timeout or 0, running)

    def _watched(self, call: Call, seconds: float) -> AbstractContextManager[None]:
        def fail() -> Settlement:
            return self._conclude(call, timeout_error(call.route.timeout or 0))

        watchdog = self._watchdog
        return watchdog.watching(seconds, self.session.queue, fail) if watchdog else nullcontext()

    def _conclude(self, call: Call, error: BaseException) -> Settlement:
        breaker, was_open = self._breaker, False
        if breaker and not self.policy.blames_the_message(call, error):
            was_open = breaker.is_open
            breaker.failed()
        if call.is_settled and not isinstance(error, Skip):
            why = f"it was acknowledged before it failed: {text_of(error)}"
            settlement = Settlement(_ACK, call.delivery, error=why)
        elif (
            breaker
            and was_open
            and (wait := breaker.wait_after_failed_trial(call.delivery.body)) is not None
        ):
            why = f"the circuit breaker is open: {text_of(error)}"
            settlement = Settlement(Action.RELEASE, call.delivery, None, wait, why)
        else:
            settlement = self.policy.conclude(call, error)
        settlement.cause = error
        if call.is_settled:
            self.announce([settlement])
        self._report(settlement, call)
        if self._is_in_a_worker and not isinstance(error, (Skip, Snooze)):
            self._drop_unneeded_cause(settlement)
        return settlement

    def _drop_unneeded_cause(self, settlement: Settlement) -> None:
        """An error keeps its frames and their variables alive, and a batch holds hundreds."""
        middleware = self._middleware
        if not (middleware.settled or middleware.settling or middleware.concluded):
            settlement.cause = _REPORTED

    def _report(self, settlement: Settlement, call: Call | None) -> Settlement:
        self.note_outcome(settlement, call)
        if settlement.error:
            report(self.session.queue, settlement, self._tracebacks)
        if self._waiting and settlement.action is Action.RETRY:
            self._waiting.add(settlement.summary().id, settlement.delay)
        return settlement


def _wrapped(call: Call, awaitable: Awaitable[Any]) -> Awaitable[Any]:
    return call.around_awaitable(awaitable) if call.around_awaitable else awaitable


def _just_run(data: dict[str, Any]) -> Steps:
    return (yield Run(data))


def _acknowledge_and_run(call: Call, data: dict[str, Any]) -> Steps:
    # A payload that its handler cannot be given must fail while the message is still there.
    call.decode(call.route.innermost, data)
    try:
        yield partial(call.settle_now, Settlement(_ACK, call.delivery))
    except BabelQueueError as error:
        raise Postpone(f"it could not be acknowledged first: {error}") from None
    return (yield Run(data))
