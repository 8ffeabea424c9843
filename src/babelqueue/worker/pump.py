"""Moves one queue's messages from the broker to the lanes, and their settlements back.

No handler runs on this thread, so however long one takes, its lease is renewed.
"""

import logging
import time
from collections.abc import Callable

from babelqueue.exceptions import ConsumerLostError, TransportError
from babelqueue.transports.messages import Action
from babelqueue.worker.holdings import Holdings, Patience
from babelqueue.worker.shutdown import Shutdown
from babelqueue.worker.tray import Tray
from babelqueue.worker.window import Window

log = logging.getLogger("babelqueue.worker")

TICK = 0.02
"""The longest that a finished message waits for the pump."""
QUICK_HANDLER = 0.001
"""How long the pump first waits for what it has just handed out."""
IDLE_WAIT = 0.2
"""The longest that a request to stop does."""
FINITE_RUN_OUTAGE = 5.0
"""How long a run that is ending, or is meant to, waits for a broker that keeps failing."""

STALLED_AFTER = 120.0
"""No call to a broker takes this long, even in an outage."""

_GIVEN_BACK = (Action.RELEASE, Action.LEAVE)


class Pump:
    def __init__(
        self,
        holdings: Holdings,
        tray: Tray,
        window: Window,
        shutdown: Shutdown,
        offer: Callable[[Tray, int], None],
        idle_timeout: float | None,
    ) -> None:
        self._holdings = holdings
        self._tray = tray
        self._window = window
        self._shutdown = shutdown
        self._offer = offer
        self._idle_timeout = idle_timeout
        self._drained = self._has_turned = False
        self._patience = Patience(2.0)
        self._healthy_at = self._reserved_at = self._turned_at = time.monotonic()

    def is_live(self) -> bool:
        return time.monotonic() - self._turned_at < STALLED_AFTER

    def is_ready(self) -> bool:
        return self._has_turned and not (self._patience.failures or self._shutdown.requested)

    def run(self) -> None:
        try:
            while not self._is_done():
                self._turned_at = time.monotonic()
                try:
                    self._turn()
                except TransportError as error:
                    self._recover(error)
            self._let_go()
        except BaseException as error:
            self._shutdown.fail(error)
        finally:
            self._holdings.close()

    def _is_done(self) -> bool:
        if not self._shutdown.requested:
            return False
        holdings = self._holdings
        hopeful = holdings.refusal and not self._is_refused_for_good()
        return not (self._tray.load or holdings.unsettled or hopeful) or self._shutdown.is_overdue()

    def _is_refused_for_good(self) -> bool:
        return time.monotonic() - self._holdings.refused_since > FINITE_RUN_OUTAGE

    def _turn(self) -> None:
        tray, holdings, window = self._tray, self._holdings, self._window
        tray.silence()
        stopping = self._shutdown.requested
        self._collect()
        holdings.release(window.take_back_surplus(tray, everything=stopping))
        holdings.settle()
        if holdings.renew():
            # Some were lost, and no lane may start those. The rest go back with them.
            holdings.release(window.take_back_surplus(tray, everything=True))
        tray.bytes = holdings.bytes()
        if window.is_spent() or self._has_been_idle():
            self._shutdown.request()
            stopping = True
        if stopping or holdings.is_clogged():
            window.step_aside(tray)
            if self._idle_timeout is not None and self._is_refused_for_good():
                self._shutdown.request()
            tray.wait(0 if self._is_done() else TICK)
        elif room := window.room(tray):
            self._reserve(room)
        else:
            tray.wait(TICK)
        self._note_health()

    def _collect(self) -> None:
        finished = self._window.collect(self._tray)
        self._holdings.add(finished)
        self._holdings.release(self._window.take_back_halted(self._tray))
        if any(settlement.action not in _GIVEN_BACK for settlement in finished):
            self._tray.quiet_since = None

    def _reserve(self, room: int) -> None:
        tray = self._tray
        reserved = self._holdings.reserve(room, self._wait())
        count = 0 if self._shutdown.requested else self._window.admit(tray, reserved)
        try:
            if count < len(reserved):
                # First, since a suspect may crash the process while these are still ours.
                self._holdings.release(reserved[count:])
                self._holdings.settle()
        finally:
            if count:
                self._reserved_at = time.monotonic()
                tray.unstarted.extend(reserved[:count])
                self._offer(tray, count)
        self._drained = len(reserved) < room
        if self._drained:
            tray.quiet_since = tray.quiet_since or time.monotonic()
            if count and reserved[0].key is not None:
                # The broker may be holding back the next of this key until this one is settled.
                tray.wait(QUICK_HANDLER)

    def _has_been_idle(self) -> bool:
        timeout = self._idle_timeout
        return timeout is not None and self._drained and self._window.has_been_quiet(timeout)

    def _wait(self) -> float:
        if self._tray.load:
            # Most handlers are quick, so look for their results soon, and then less often.
            return min(max(time.monotonic() - self._reserved_at, QUICK_HANDLER), 2 * TICK)
        return IDLE_WAIT if self._idle_timeout is None else min(self._idle_timeout / 4, IDLE_WAIT)

    def _recover(self, error: TransportError) -> None:
        self._window.step_aside(self._tray)
        self._tray.quiet_since = None
        if isinstance(error, ConsumerLostError):
            self._window.take_back_surplus(self._tray, everything=True)
            self._holdings.close()
        outage = time.monotonic() - self._healthy_at
        if self._idle_timeout is not None and outage > max(FINITE_RUN_OUTAGE, self._idle_timeout):
            raise error
        wait = self._patience.next_wait()
        log.warning(
            "%r is unavailable; trying again in %.2g s: %s", self._holdings.queue, wait, error
        )
        self._tray.silence()
        if not self._is_done():
            self._tray.wait(wait)

    def _note_health(self) -> None:
        self._healthy_at, self._has_turned = time.monotonic(), True
        if self._patience.failures:
            self._patience.failures = 0
            log.info("%r is available again", self._holdings.queue)

    def _let_go(self) -> None:
        self._window.take_back_surplus(self._tray, everything=True)
        self._collect()
        queue, refusal = self._holdings.queue, self._holdings.refusal
        if refusal and self._idle_timeout is not None:
            self._shutdown.fail(refusal)
        if self._tray.load:
            log.warning("releasing %d on %r that did not finish in time", self._tray.load, queue)
        try:
            self._holdings.release_everything()
        except TransportError as error:
            log.warning("what %r still holds comes back when its lease lapses: %s", queue, error)
