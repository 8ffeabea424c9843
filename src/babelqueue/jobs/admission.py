"""The middleware that holds a job to what the state store says, and notes how it ended.

A job passes through `handling`, which decides whether it starts; `concluded`, which notes its
outcome on its `Run`; and `settling`, which keeps its message until that outcome is in the store.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from babelqueue.core.context import MIN_RELEASE_DELAY, Call, Postpone, Skip
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import Action, Settlement
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.routes import Route, Routes, UnknownUrnRoute
from babelqueue.core.steps import Steps
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import InvalidPayloadError
from babelqueue.jobs import interrupts
from babelqueue.jobs.coordinator import QUICK, Coordinator
from babelqueue.jobs.run_factory import RunFactory, limits_of, may_park
from babelqueue.jobs.runs import ENDED, Run, State
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.results import encode_result
from babelqueue.jobs.tracking.tracker import CANCELLED
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.thread import NextTurn

log = logging.getLogger("babelqueue.jobs")

_LONGEST_OUTAGE_WAIT = 10.0
_LEAST_WAIT = 0.001
_LONGEST_ERROR = 2_000


class Admission(Middleware):
    depth = 1.5
    """Inside the schemas, so that the limits' key functions see decrypted fields."""

    def __init__(self, store: JobStore, publisher: Publisher, routes: Routes, schemas: Any) -> None:
        self._store = store
        self._publisher = publisher
        self._runs = RunFactory(routes, schemas.open if store.cipher else None)
        self._is_quick: dict[Route | None, bool] = {}
        """Whether each route's latest job was quick enough for the next to need no claim."""
        self._start_afresh()
        reset_after_fork(self._start_afresh)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        route, delivery = call.route, call.delivery
        run = delivery.run or self._runs.make(route, call.envelope, delivery, call.session.queue)
        if run is None or isinstance(route, UnknownUrnRoute):
            return proceed(data)
        return self._steps(run, call, data, proceed)

    def concluded(self, queue: str, settlement: Settlement, call: Call | None) -> None:
        run: Run | None = settlement.delivery.run
        if settlement.error is None and settlement.action is Action.ACK:
            if not run:
                return
            run.state = "succeeded"
        elif not (run := self._note_failure(queue, settlement, call)):
            return
        if not (run.is_tracked or run.member):
            run.is_recorded = True
            return
        self._coordinator.ended.append(run)
        if run.is_claimed:  # Someone may be waiting for its result.
            self._coordinator.thread.wake()

    def settling(self, settlements: Sequence[Settlement]) -> Sequence[Settlement]:
        ended = []
        for each in settlements:
            if (run := each.delivery.run) and run.state:
                ended.append((each, run))
            elif run and run.due_at and each.action is Action.RELEASE and not each.delay:
                # It goes back unstarted, and its place in a limit's line must not stay empty.
                each.delay = max(run.due_at - time.monotonic(), 0)
        if not all(run.is_recorded for _, run in ended):
            self._wait_for_a_turn()
        waiting = []
        for settlement, run in ended:
            # A retry need not wait, since its next run will correct the record.
            if not run.is_recorded and run.state in ENDED:
                waiting.append(settlement)
            elif run.state == "cancelled" and settlement.action is not Action.ACK:
                # It failed before this worker had heard of its cancellation.
                settlement.action, settlement.copy, settlement.error = Action.ACK, None, CANCELLED
        return waiting

    def stopped(self) -> None:
        if self._coordinator.limiter.close() or self._coordinator.ended:
            self._wait_for_a_turn()

    def _start_afresh(self) -> None:
        self._coordinator = Coordinator(self._store, self._publisher)

    def _wait_for_a_turn(self) -> None:
        thread = self._coordinator.thread
        turn = thread.wake()
        if not thread.outage():
            turn.wait()

    def _steps(self, run: Run, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        coordinator, route = self._coordinator, call.route
        is_admitted = not (run.skip or run.due_at or run.limits != () or self._must_claim(run))
        if not is_admitted or time.monotonic() >= run.fresh_until:
            yield from self._admit(run, call, data)
        task = interrupts.allow(run) if route.is_async and not route.may_block else None
        if route.wraps_async and not route.is_async:
            call.around_awaitable = partial(interrupts.interruptible, run)
        run.started_at, run.call = time.monotonic(), call
        coordinator.running[run] = None
        if not coordinator.is_watching:
            coordinator.thread.wake()
        try:
            result = yield from proceed(data)
            if run.new_members:
                yield partial(run.new_members.close, send=True)
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            if run.is_cancelled and (is_failure or interrupts.is_interrupt(run, error)):
                raise Skip(CANCELLED) from None
            raise
        finally:
            del coordinator.running[run]
            run.call = None
            if task and run.is_interrupted:
                task.uncancel()
            run.interrupt, duration = None, time.monotonic() - run.started_at
            # After a crash, only a claim can tell that an at-most-once job has gone.
            self._is_quick[run.route] = duration < QUICK / 2 and not route.at_most_once
            if run.limits and coordinator.limiter.give_back(run, duration):
                coordinator.thread.wake()
        if run.is_tracked and result is not None and route.is_tracked:
            _keep_result(run, result)
        return result

    def _admit(self, run: Run, call: Call, data: dict[str, Any]) -> Steps:
        """Returns once the job may start, and has taken its share of each limit."""
        limiter = self._coordinator.limiter
        run.attempt = call.envelope.attempts + 1  # The broker's own count is in it by now.
        if run.limits is None:
            run.limits = limits_of(run, call.envelope, data)
        if call.scope.skips_waits:
            run.limits = ()
        run.may_park = may_park(call)
        while True:
            start_by = yield from self._take_share(run, call)
            try:
                while run.superseded_key and run.superseded_read_at < limiter.free_since(run):
                    # Its slot has just been another job's, which may have been a newer one.
                    yield from self._request(self._coordinator.recheck, run)
                    _refuse_if_told(run)
                if not run.is_claimed and run.is_tracked and self._needs_claim_now(run):
                    run.call = call
                    yield from self._request(self._coordinator.claim, run)
                    _refuse_if_told(run)
            except BaseException:
                limiter.give_back(run, None)
                raise
            finally:
                run.call = None
            if (late_by := time.monotonic() - start_by) <= 0:
                return
            limiter.give_back(run, None)
            limiter.note_late_start(late_by)

    def _take_share(self, run: Run, call: Call) -> Steps:
        """Asks the store until each limit has room. Returns the time by which it must start."""
        coordinator = self._coordinator
        must_ask = time.monotonic() >= run.fresh_until and not _is_handed_a_slot(run)
        while True:
            if must_ask:
                yield from self._request(coordinator.ask, run, partial(self._runs.upcoming, call))
            _refuse_if_told(run)
            taken = coordinator.limiter.take(run, must_ask) if run.limits else math.inf
            if isinstance(taken, Future):
                run.fresh_until = time.monotonic()  # It may be cancelled or superseded meanwhile.
                coordinator.thread.wake()
                raise Postpone(resumed=taken)
            if taken is not None:
                return taken
            must_ask = True

    def _must_claim(self, run: Run) -> bool:
        return run.is_tracked and (run.must_claim or not self._is_quick.get(run.route))

    def _needs_claim_now(self, run: Run) -> bool:
        return self._must_claim(run) or time.monotonic() >= run.fresh_until

    def _request(self, request: Callable[..., NextTurn], *arguments: object) -> Steps:
        """Waits for the state thread to serve it. In an outage, the job goes back instead."""
        thread = self._coordinator.thread
        if thread.outage():
            thread.wake()  # No request is made, since they would pile up behind a silent store.
        else:
            turn = request(*arguments)
            yield turn.as_step()
            if turn.has_succeeded:
                return
        raise Postpone(delay=_delay_in(thread.outage()))

    def _note_failure(self, queue: str, settlement: Settlement, call: Call | None) -> Run | None:
        """For any end but success. Returns the run to record, if there is one."""
        delivery = settlement.delivery
        run: Run | None = delivery.run
        has_begun = run and (run.is_claimed or run.started_at)
        if settlement.action in (Action.RELEASE, Action.LEAVE) and not has_begun:
            return None
        run = run or self._runs.for_failure(delivery, queue, call)
        # With the lease lost, the message will run again, whatever this run has decided.
        if not run or (call and not call.is_settled and not call.session.holds(delivery)):
            return None
        outage = self._coordinator.thread.outage()
        if outage and not has_begun and not (call and call.is_settled):
            # Such failures need no handler, so a whole backlog of them would pile up unrecorded.
            settlement.action, settlement.copy = Action.RELEASE, None
            settlement.delay, settlement.is_expired = _delay_in(outage), False
            self._coordinator.thread.wake()
            return None
        if settlement.resumed:  # It is parked, and will be claimed again.
            run.is_claimed = False
            return None
        run.result, run.due_at = None, time.monotonic() + settlement.delay
        state, why = _outcome_of(run, settlement)
        run.error, run.state = bounded(why, _LONGEST_ERROR), state
        return run


def _delay_in(outage: float) -> float:
    """Longer as the outage goes on, so that a backlog does not keep the worker busy."""
    return min(MIN_RELEASE_DELAY + outage / 2, _LONGEST_OUTAGE_WAIT)


def _is_handed_a_slot(run: Run) -> bool:
    """Whether it has been resumed for a slot, which would stand empty while it asked the store.

    A tracked job learns of a cancellation from its claim. Batches and debouncing need a read.
    """
    if not run.was_parked or run.member or run.superseded_key:
        return False
    return not any(limit.period for limit, _ in run.limits or ())


def _outcome_of(run: Run, settlement: Settlement) -> tuple[State, str]:
    """With the error that its status is to show."""
    cause, why = settlement.cause, settlement.error or ""
    if isinstance(cause, Skip):
        state, why = run.skip or ("cancelled", CANCELLED)
        return state, "" if why == CANCELLED or state == "succeeded" else why
    if settlement.action is Action.RELEASE:
        return "retrying", ""
    why = why if cause is None else f"{type(cause).__name__}: {why}"
    return "retrying" if settlement.action is Action.RETRY else "failed", why


def _refuse_if_told(run: Run) -> None:
    if run.skip:
        raise Skip(run.skip[1])
    if run.due_at:
        raise Postpone(delay=max(run.due_at - time.monotonic(), _LEAST_WAIT))


def _keep_result(run: Run, result: object) -> None:
    """A result that cannot be stored is reported to whoever waits. It does not fail the job."""
    try:
        run.result = encode_result(result)
    except Exception as error:  # Dumping a model runs the user's code.
        why = str(error) if isinstance(error, InvalidPayloadError) else type(error).__name__
        run.error = bounded(f"its result could not be stored: {why}", _LONGEST_ERROR)
        log.error("message %r succeeded, but its result could not be stored", bounded(run.id, 100))
