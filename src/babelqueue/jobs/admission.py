"""The middleware that holds a job to what the state store says, and notes how it ended."""

import logging
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from babelqueue.core.context import MIN_RELEASE_DELAY, Call, Postpone, Skip
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.routes import ReceiveRoute, Route, Routes, UnknownUrnRoute
from babelqueue.core.steps import Steps
from babelqueue.envelope.extensions import extensions_of
from babelqueue.envelope.reading import Envelope, read
from babelqueue.envelope.text import bounded, well_formed
from babelqueue.exceptions import InvalidPayloadError
from babelqueue.jobs import debouncing
from babelqueue.jobs.batches.records import member_in
from babelqueue.jobs.coordinator import QUICK, Coordinator
from babelqueue.jobs.limits.limiter import MAX_PARKED_BODY, keys_of, limit_key
from babelqueue.jobs.runs import ENDED, Run, State, new_holder
from babelqueue.jobs.state_thread import NextTurn
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.records import job_key
from babelqueue.jobs.tracking.results import encode_result
from babelqueue.jobs.tracking.tracker import CANCELLED
from babelqueue.publishing.publisher import Publisher

log = logging.getLogger("babelqueue.jobs")

_MOST_LOOKED_AHEAD = 1_000
_LARGEST_LOOKED_AHEAD = 2**18
"""Beside the time that a larger message takes, a round trip of its own is small."""
_LONGEST_OUTAGE_WAIT = 10.0
_LEAST_WAIT = 0.001
_LONGEST_ERROR = 2_000
_NO_EXTENSIONS: Mapping[str, Any] = {}


class Admission(Middleware):
    depth = 1.5
    """Inside the schemas, so that the limits' key functions see decrypted fields."""

    def __init__(self, store: JobStore, publisher: Publisher, routes: Routes, schemas: Any) -> None:
        self._store = store
        self._publisher = publisher
        self._routes = routes
        self._decrypt = schemas.open if store.cipher else None
        self._is_quick: dict[Route | None, bool] = {}
        """Whether each route's latest job was."""
        self._start_afresh()
        reset_after_fork(self._start_afresh)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        delivery = call.delivery
        run = delivery.run or self._new_run(call.route, call.envelope, delivery, call.session.queue)
        if run is None or isinstance(call.route, UnknownUrnRoute):
            return proceed(data)
        return self._steps(run, call, data, proceed)

    def concluded(self, queue: str, settlement: Settlement, call: Call | None) -> None:
        delivery = settlement.delivery
        run: Run | None = delivery.run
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
        thread = self._coordinator.thread
        if not all(run.is_recorded for _, run in ended):
            turn = thread.wake()
            if not thread.outage():
                turn.wait()
        waiting = []
        for settlement, run in ended:
            if run.state == "cancelled" and settlement.action is not Action.ACK:
                # It failed before this worker had heard of its cancellation.
                settlement.action, settlement.copy, settlement.error = Action.ACK, None, CANCELLED
            # A retry need not wait, since its next run will correct the record.
            if not run.is_recorded and run.state in ENDED:
                waiting.append(settlement)
        return waiting

    def stopped(self) -> None:
        coordinator = self._coordinator
        if coordinator.limiter.close() or coordinator.ended:
            turn = coordinator.thread.wake()
            if not coordinator.thread.outage():
                turn.wait()

    def _start_afresh(self) -> None:
        self._coordinator = Coordinator(self._store, self._publisher)

    def _steps(self, run: Run, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        coordinator, route = self._coordinator, call.route
        is_admitted = not (run.skip or run.due_at or run.limits != () or self._must_claim(run))
        if not is_admitted or time.monotonic() >= run.fresh_until:
            yield from self._admit(run, call, data)
        task = _current_task() if route.is_async and not route.may_block else None
        if task:
            run.interrupt = partial(task.get_loop().call_soon_threadsafe, _interrupt, run, task)
        run.started_at = time.monotonic()
        coordinator.running[run] = None
        try:
            result = yield from proceed(data)
            if run.new_members:
                yield partial(run.new_members.close, send=True)
        except BaseException as error:
            is_interrupt = run.is_interrupted and _is_cancellation(error)
            if is_interrupt or (run.is_cancelled and isinstance(error, Exception)):
                raise Skip(CANCELLED) from None
            raise
        finally:
            del coordinator.running[run]
            if task and run.is_interrupted:
                task.uncancel()
            run.interrupt, duration = None, time.monotonic() - run.started_at
            self._is_quick[run.route] = duration < QUICK / 2
            if run.limits and coordinator.limiter.give_back(run, duration):
                coordinator.thread.wake()
        if run.is_tracked and result is not None and route.is_tracked:
            _keep_result(run, result)
        return result

    def _admit(self, run: Run, call: Call, data: dict[str, Any]) -> Steps:
        """Returns once the job may start, and has taken its share of each limit."""
        coordinator, has_asked = self._coordinator, False
        if run.limits is None:
            run.limits = _limits_of(run, call.envelope, data)
        if call.scope.skips_waits:
            run.limits = ()
        run.may_park = _may_park(call)
        while True:
            if not has_asked and time.monotonic() >= run.fresh_until:
                yield from self._wait(coordinator.ask(run, partial(self._look_ahead, call)))
                has_asked = True
            _refuse_if_told(run)
            taken = coordinator.limiter.take(run, has_asked) if run.limits else float("inf")
            if isinstance(taken, Future):
                run.fresh_until = 0.0
                coordinator.thread.wake()
                raise Postpone(resumed=taken)
            if taken is None:
                yield from self._wait(coordinator.ask(run, partial(self._look_ahead, call)))
                has_asked = True
                continue
            try:
                is_stale = run.is_tracked and time.monotonic() >= run.fresh_until
                if (is_stale or self._must_claim(run)) and not run.is_claimed:
                    yield from self._wait(coordinator.claim(run))
                    _refuse_if_told(run)
            except BaseException:
                coordinator.limiter.give_back(run, None)
                raise
            if (late_by := time.monotonic() - taken) <= 0:
                return
            coordinator.limiter.give_back(run, None)
            coordinator.limiter.note_late_start(late_by)
            has_asked = False

    def _must_claim(self, run: Run) -> bool:
        return run.is_tracked and (run.must_claim or not self._is_quick.get(run.route))

    def _wait(self, turn: NextTurn) -> Steps:
        thread = self._coordinator.thread
        if not thread.outage():
            yield turn.as_step()
        if not turn.has_succeeded:
            # Longer as the outage goes on, so that a backlog does not keep the worker busy.
            raise Postpone(delay=min(MIN_RELEASE_DELAY + thread.outage() / 2, _LONGEST_OUTAGE_WAIT))

    def _look_ahead(self, call: Call) -> list[Run]:
        """On the state thread, while handlers' threads may be taking these same deliveries."""
        upcoming = call.scope.upcoming(call.delivery) if call.scope.upcoming else ()
        runs = [each.run or self._run_ahead(each, call) for each in upcoming[:_MOST_LOOKED_AHEAD]]
        return [run for run in runs if run and not run.started_at]

    def _run_ahead(self, delivery: Delivery, asking: Call) -> Run | None:
        if delivery.envelope or len(delivery.body) > _LARGEST_LOOKED_AHEAD:
            return None
        if not isinstance(envelope := read(delivery.body), Envelope):
            return None
        delivery.envelope = envelope
        if not (route := self._routes.get(envelope.job) or self._routes.catch_all):
            return None
        run = self._new_run(route, envelope, delivery, asking.session.queue)
        if run and run.limits is None:
            call = Call(route, envelope, delivery, asking.session, asking.scope)
            run.may_park = _may_park(call)
            with suppress(Exception):  # It is raised again when the job's turn comes.
                data = self._decrypt(call, envelope.data) if self._decrypt else envelope.data
                run.limits = _limits_of(run, envelope, data)
        return run

    def _new_run(
        self, route: Route | None, envelope: Envelope, delivery: Delivery, queue: str
    ) -> Run | None:
        """None if the delivery has no use for the state store."""
        meta = envelope.meta
        extensions = extensions_of(meta) if "ext" in meta else _NO_EXTENSIONS
        if isinstance(route, ReceiveRoute):
            is_tracked = bool((own := self._routes.get(envelope.job)) and own.is_tracked)
        else:
            is_tracked = route is None or route.is_tracked
        is_tracked |= extensions.get("track") is True
        if not (is_tracked or extensions or (route and route.limits)):
            return None
        message_id, created_at = meta.get("id") or "", meta.get("created_at") or 0
        attempt = envelope.attempts + 1
        urn = envelope.job if envelope.job.isascii() else well_formed(envelope.job)
        run = Run(route, queue, urn, message_id, created_at, attempt, delivery.lapses, new_holder())
        if is_tracked and message_id:
            run.is_tracked, run.key = True, job_key(message_id, meta.get("subscriber"))
            run.checksum = zlib.crc32(delivery.body)
        if extensions:
            run.member = member_in(extensions)
            if isinstance(extensions.get("debounce"), str):
                run.superseded_key = debouncing.superseded_key(queue, message_id, created_at)
        if run.superseded_key or (route and route.limits):
            run.limits = None
        elif not (run.is_tracked or run.member):
            return None
        # The state thread and a handler's may both get here, and must then agree on one.
        delivery.run = delivery.run or run
        agreed: Run = delivery.run
        return agreed

    def _note_failure(self, queue: str, settlement: Settlement, call: Call | None) -> Run | None:
        """The run to record, if there is one."""
        delivery, action, cause = settlement.delivery, settlement.action, settlement.cause
        run: Run | None = delivery.run
        if action in (Action.RELEASE, Action.LEAVE) and not (run and run.is_claimed):
            return None
        if not run:
            envelope = call.envelope if call else read(delivery.body, True)
            if isinstance(envelope, Envelope):
                run = self._new_run(self._routes.get(envelope.job), envelope, delivery, queue)
        # With the lease lost, the message will run again, whatever this run has decided.
        if not run or (call and not call.is_settled and not call.session.holds(delivery)):
            return None
        if settlement.resumed:  # It is parked, and will be claimed again.
            run.is_claimed = False
            return None
        state: State = "retrying" if action in (Action.RETRY, Action.RELEASE) else "failed"
        why = settlement.error or ""
        if isinstance(cause, Skip):
            state, why = run.skip or ("cancelled", CANCELLED)
        elif cause is not None and action is not Action.RELEASE:
            why = f"{type(cause).__name__}: {why}"
        is_routine = action is Action.RELEASE or why == CANCELLED or state == "succeeded"
        run.state, run.error = state, "" if is_routine else bounded(why, _LONGEST_ERROR)
        run.result, run.due_at = None, time.monotonic() + settlement.delay
        return run


def _limits_of(run: Run, envelope: Envelope, data: dict[str, Any]) -> Any:
    keys = keys_of(run.route.limits, data) if run.route else []
    if run.superseded_key:
        value = f"{run.queue}\0{run.urn}\0{extensions_of(envelope.meta)['debounce']}"
        keys.insert(0, (debouncing.ONE_AT_A_TIME, limit_key(debouncing.ONE_AT_A_TIME, value)))
    return keys


def _may_park(call: Call) -> bool:
    """A keyed message goes back with those behind it, so that their order is kept."""
    delivery, is_in_a_worker = call.delivery, call.scope.upcoming is not None
    return is_in_a_worker and delivery.key is None and len(delivery.body) <= MAX_PARKED_BODY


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


def _interrupt(run: Run, task: Any) -> None:
    """On the loop. The task runs one job after another, so check that this one has not ended."""
    if run.interrupt:
        run.is_interrupted = True
        task.cancel()


def _current_task() -> Any:
    asyncio = sys.modules["asyncio"]
    return asyncio.current_task() if asyncio._get_running_loop() else None


def _is_cancellation(error: BaseException) -> bool:
    return isinstance(error, sys.modules["asyncio"].CancelledError)
