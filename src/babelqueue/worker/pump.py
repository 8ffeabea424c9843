"""Moves one queue's messages from the broker to the executor, and their settlements back.

No handler runs on this thread, so however long one takes, its lease is renewed.
"""

import logging
import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from babelqueue.core.backoff import ErrorBackoff
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.exceptions import TransportError
from babelqueue.transports.session import Session, releases
from babelqueue.worker.buffer import Buffer
from babelqueue.worker.capacity import Capacity
from babelqueue.worker.crash_counts import ReceiveCounts, StoreGetter, crash_counter
from babelqueue.worker.events import EventThreads
from babelqueue.worker.isolation import SUSPECT_LAPSES, IsolatedRuns, group_size
from babelqueue.worker.pauses import Pauses
from babelqueue.worker.queue_order import QueueOrder
from babelqueue.worker.shutdown import IdleTimer, Shutdown

log = logging.getLogger("babelqueue.worker")

TICK = 0.02
"""How long a finished message may wait for the pump."""
BRIEF_WAIT = 0.001
IDLE_WAIT = 0.2
"""How long an idle pump may take to notice `stop()`."""
IDLE_TURNS_A_SECOND = 400
"""With very many idle queues, pumps wait longer, so that together they wake only this often."""
FINITE_RUN_OUTAGE = 5.0
"""How long a burst, or a worker that is stopping, waits for a broker that keeps failing."""
STALLED_AFTER = 120.0
"""No call to a broker takes this long, even in an outage."""


class Shared(Struct, frozen=True):
    """What the pumps of one worker have in common."""

    queues: int
    capacity: Capacity
    shutdown: Shutdown
    idle_timer: IdleTimer | None
    """Only a finite run has one."""
    events: EventThreads
    store: StoreGetter
    pauses: Pauses
    order: QueueOrder | None
    clock: Callable[[], float]


class Pump:
    def __init__(
        self, session: Session, buffer: Buffer, shared: Shared, offer: Callable[[Buffer, int], None]
    ) -> None:
        self._session = session
        self._buffer = buffer
        self._shared = shared
        self._capacity, self._shutdown, self._clock = shared.capacity, shared.shutdown, shared.clock
        self._offer = buffer.offer = offer
        self._isolated = IsolatedRuns(session.queue, lambda: crash_counter(session, shared.store))
        max_attempts = buffer.dispatcher.policy.max_attempts_of
        self._receives = ReceiveCounts.of(session, shared.store, max_attempts)
        self._suspect: Delivery | None = None
        """Kept until the worker has room to isolate it."""
        self._batch_limit = math.inf
        self._is_empty, self._is_drained, self._has_turned = True, False, False
        self._is_paused = False
        self._backoff = ErrorBackoff(2.0)
        self._healthy_at = self._reserved_at = self._turned_at = self._clock()

    def is_live(self) -> bool:
        return self._clock() - self._turned_at < STALLED_AFTER

    def is_ready(self) -> bool:
        return self._has_turned and not (self._backoff.failures or self._shutdown.requested)

    def run(self) -> None:
        try:
            while not self.is_done():
                if (wait := self.turn()) and not self.is_done():
                    self._buffer.wait(wait)
            self.finish()
        except BaseException as error:
            self._shutdown.fail(error)
            self._capacity.refund(self._buffer, self._buffer.take_back_everything())
        finally:
            self._session.close()

    def is_done(self) -> bool:
        if not self._shutdown.requested:
            return False
        session = self._session
        may_be_accepted = session.refusal and not self._is_refused_for_good()
        is_busy = self._buffer.load or session.pending or session.held_back or may_be_accepted
        return not is_busy or self._shutdown.is_overdue()

    def turn(self) -> float:
        """Settle, renew and reserve, once. Returns how long to wait unless it is woken."""
        self._turned_at = self._clock()
        self._buffer.clear_wakeups()
        try:
            self._settle_and_renew()
            wait = self._fill()
        except TransportError as error:
            return self._recover(error)
        self._healthy_at, self._has_turned = self._clock(), True
        if self._backoff.failures:
            self._backoff.failures = 0
            log.info("%r is available again", self._session.queue)
        return wait

    def finish(self) -> None:
        """Give back whatever is left."""
        session, buffer = self._session, self._buffer
        self._take_back_everything()
        self._collect()
        self._isolated.excuse()
        if session.refusal and self._shared.idle_timer:
            self._shutdown.fail(session.refusal)
        if buffer.load:
            log.warning(
                "releasing %d on %r that did not finish in time", buffer.load, session.queue
            )
        try:
            self._announce(session.release_everything())
        except TransportError as error:
            log.warning(
                "what %r still holds comes back when its lease expires: %s", session.queue, error
            )

    def _settle_and_renew(self) -> None:
        session, buffer = self._session, self._buffer
        self._collect()
        self._follow_pause()
        if self._shutdown.requested or self._is_paused:
            self._take_back_everything()
            if self._shutdown.requested and self._shutdown.is_blameless:
                self._isolated.excuse()
        elif surplus := self._capacity.prefetch.surplus(buffer):
            self._take_back(buffer.take_back(surplus))
        self._announce(session.settle())
        if resumed := buffer.resume_keys(self._capacity.prefetch.key_credit):
            self._offer(buffer, resumed)
        if not session.renew():
            # A delivery whose lease is lost must not start, so release all that have not started.
            self._take_back_everything()
            self._announce(session.settle())  # Before later ones with their keys are reserved.

    def _follow_pause(self) -> None:
        pauses, queue = self._shared.pauses, self._session.queue
        if self._backoff.failures:
            pauses.read_if_never_read()
        if self._is_paused != (queue in pauses.queues):
            self._is_paused = not self._is_paused
            if self._is_paused:
                self._take_back_everything()  # First, so that no job starts after the log's line.
            log.warning("%r is %s", queue, "paused" if self._is_paused else "resumed")

    def _fill(self) -> float:
        capacity, buffer, idle_timer = self._capacity, self._buffer, self._shared.idle_timer
        is_working = capacity.load or self._suspect or self._shared.events.pending
        is_idle = idle_timer and self._is_drained and not is_working and idle_timer.has_run_out()
        has_too_many_refused = self._session.has_too_many_refused()
        is_hopeless = has_too_many_refused and idle_timer and self._is_refused_for_good()
        is_spent = capacity.is_spent() and not self._shared.events.pending
        if not self._shutdown.requested and (is_idle or is_hopeless or is_spent):
            self._shutdown.request()
        if suspect := self._suspect:
            self._suspect = None
            self._start([suspect], booked=0)
            return TICK if self._suspect else 0
        if self._shutdown.requested or has_too_many_refused or self._is_paused:
            self._step_aside()
            return self._rest() if self._is_paused and not self._session.held else TICK
        order, queue = self._shared.order, self._session.queue
        most = min(self._batch_limit, order.allowance(queue)) if order else self._batch_limit
        if not most or self._shared.pauses.is_unknown():
            capacity.step_aside(buffer)
            return TICK
        # Room that was booked while waiting on an empty queue would be lost to the others.
        is_polling = self._is_empty and self._shared.queues > 1
        is_polling = is_polling and (not order or order.may_poll(queue))
        booked = capacity.book(buffer, 0 if is_polling else most)
        if order and booked == 0:
            order.step_aside(queue)
        if booked is not None:
            return self._reserve(booked)
        return TICK if self._session.held or capacity.is_next(buffer) else self._idle_wait()

    def _step_aside(self) -> None:
        self._capacity.step_aside(self._buffer)
        if self._shared.order:
            self._shared.order.step_aside(self._session.queue)

    def _rest(self) -> float:
        """While paused. An open consumer may hold messages of its own, which must not wait here."""
        self._session.close()
        self._is_empty = self._is_drained = True
        if self._shared.idle_timer:
            self._shared.idle_timer.note_empty(self._session.queue)
        return self._idle_wait()

    def _reserve(self, booked: int) -> float:
        reserved: list[Delivery] = []
        limit, wait = booked or 1, self._reserve_wait(booked)
        waits_until = self._clock() + wait
        try:
            reserved = self._session.reserve(limit, wait)
            self._buffer.counts.reserved(reserved, limit)
            if self._receives:
                self._receives.correct(reserved)
            for suspect in [each for each in reserved if each.lapses >= SUSPECT_LAPSES]:
                if self._buffer.dispatcher.policy.max_attempts_of(suspect) is None:
                    suspect.lapses = 0  # No handler of ours will see it, so it cannot be the cause.
        finally:
            started = self._start(reserved, booked)
        if order := self._shared.order:
            queue = self._session.queue
            if reserved or not (order.expects_messages(queue) and self._session.has_backlog()):
                order.note_reserve(queue, len(reserved))
        self._is_empty, self._is_drained = not reserved, len(reserved) < limit
        if self._is_drained and self._shared.idle_timer:
            self._shared.idle_timer.note_empty(self._session.queue, waits_until)
        # The broker may be holding back the next of this key until this one is settled.
        return BRIEF_WAIT if self._is_drained and started and reserved[0].key is not None else 0

    def _start(self, reserved: Sequence[Delivery], booked: int) -> int:
        """Hand over as many as are admitted, and return how many that is."""
        capacity, buffer = self._capacity, self._buffer
        count = capacity.admit(buffer, booked, () if self._shutdown.requested else reserved)
        if not reserved:
            return 0
        rest = reserved[count:]
        if rest and rest[0] is capacity.isolation.waiting:
            self._suspect, *rest = rest
        size = group_size(max([each.lapses for each in reserved]), capacity.isolation.concurrency)
        self._batch_limit = size  # Those behind a suspect are likely to be suspects too.
        try:
            if rest:
                # First, since a suspect may crash the process while these are still ours.
                self._settle_later(releases(rest))
                self._announce(self._session.settle())
        finally:
            if count:
                if group_size(reserved[0].lapses, capacity.isolation.concurrency) == 1:
                    self._isolated.begin(reserved[0])
                self._reserved_at = self._clock()
                buffer.ready.extend(reserved[:count])
                self._offer(buffer, count)
        return count

    def _reserve_wait(self, booked: int) -> float:
        if booked and self._shared.queues > 1:
            return BRIEF_WAIT
        if self._buffer.load:
            # Most handlers are quick, so look for their results soon, and then less often.
            return min(max(self._clock() - self._reserved_at, BRIEF_WAIT), 2 * TICK)
        return self._idle_wait()

    def _idle_wait(self) -> float:
        wait = max(IDLE_WAIT, self._shared.queues / IDLE_TURNS_A_SECOND)
        idle_timer = self._shared.idle_timer
        return max(min(wait, idle_timer.timeout / 4), BRIEF_WAIT) if idle_timer else wait

    def _collect(self) -> None:
        if not self._buffer.finished:
            return
        finished = self._buffer.collect()
        idle_timer, given_back = self._shared.idle_timer, (Action.RELEASE, Action.LEAVE)
        # Before the load falls, or another pump could find the worker idle in between.
        if idle_timer and any(each.action not in given_back for each in finished):
            idle_timer.note_work(self._session.queue)
        self._capacity.finished(self._buffer, finished)
        self._settle_later(finished)
        if halted := self._buffer.take_back_halted():
            self._capacity.prefetch.note_halt(len(halted))
            self._take_back(halted)

    def _take_back(self, deliveries: list[Delivery]) -> None:
        self._capacity.refund(self._buffer, deliveries)
        self._settle_later(releases(deliveries))

    def _take_back_everything(self) -> None:
        self._take_back(self._buffer.take_back_everything())
        if suspect := self._suspect:
            self._suspect = None
            self._capacity.give_up(suspect)
            self._settle_later(releases([suspect]))

    def _settle_later(self, settlements: list[Settlement]) -> None:
        for each in settlements if self._isolated.running else ():
            self._isolated.end(each.delivery, has_outcome=each.action is not Action.RELEASE)
        if self._receives:
            self._receives.explain(settlements)
        self._session.add(settlements)

    def _announce(self, settled: list[Settlement]) -> None:
        self._shared.events.post(self._session.queue, settled)

    def _recover(self, error: TransportError) -> float:
        session, idle_timer = self._session, self._shared.idle_timer
        self._step_aside()
        self._is_empty = True
        if not session.consumer:
            self._take_back_everything()
        if idle_timer:
            idle_timer.note_work(session.queue)
            if self._clock() - self._healthy_at > max(FINITE_RUN_OUTAGE, idle_timer.timeout):
                raise error
        wait = self._backoff.next_wait()
        log.warning("%r is unavailable; trying again in %.2g s: %s", session.queue, wait, error)
        self._buffer.clear_wakeups()
        return wait

    def _is_refused_for_good(self) -> bool:
        return self._clock() - self._session.refused_since > FINITE_RUN_OUTAGE
