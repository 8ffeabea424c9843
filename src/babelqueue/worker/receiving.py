"""`app.receive`: the caller asks for one message at a time, under the worker's own rules."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from babelqueue.core.cleartext import safe_error
from babelqueue.core.context import Call, current_call
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.core.steps import Run, Steps, run_steps, run_steps_async
from babelqueue.exceptions import BabelQueueError, LeaseLostError, Reject, seconds
from babelqueue.worker.crash_counts import ReceiveCounts, StoreGetter, crash_counter
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.isolation import ISOLATED_LAPSES, SUSPECT_LAPSES, IsolatedRuns

log = logging.getLogger("babelqueue.worker")


class Receiver:
    """One queue's session, with a thread that renews whatever callers hold."""

    def __init__(self, dispatcher: Dispatcher, store: StoreGetter) -> None:
        self.dispatcher = dispatcher
        self._session = session = dispatcher.session
        self._isolated = IsolatedRuns(session.queue, partial(crash_counter, session, store))
        self._receives = ReceiveCounts.of(session, store, dispatcher.policy.max_attempts_of)
        self._closed = threading.Event()
        threading.Thread(target=self._renew, name="babelqueue-renew", daemon=True).start()

    def reserve(self, timeout: float, is_cancelled: Callable[[], bool]) -> Delivery | None:
        if delivery := self._session.reserve_one(timeout, is_cancelled):
            if self._receives:
                self._receives.correct([delivery])
            # The caller decides what else is held, so a suspect cannot be made to run alone.
            is_alone = len(self._session.held) == 1
            if delivery.lapses >= (SUSPECT_LAPSES if is_alone else ISOLATED_LAPSES):
                self._isolated.begin(delivery)
        return delivery

    def settle_now(self, call: Call, settlement: Settlement) -> None:
        self._before_settling(settlement)
        call.settle_now(settlement)
        if settlement.error or settlement.action is not Action.RELEASE:
            self.dispatcher.announce([settlement])
        if settlement.cause is None:  # A failure has been noted already.
            self.dispatcher.note_outcome(settlement, call)
        self._session.not_ready([settlement])  # Waits until the middleware has recorded it.

    def settle_eventually(self, settlement: Settlement) -> None:
        """Now, or else from the renewing thread, as a worker would."""
        self._before_settling(settlement)
        self._session.add([settlement])
        self._keep_up()

    def close(self) -> None:
        self._closed.set()
        self._isolated.excuse()
        try:
            self.dispatcher.announce(self._session.release_everything())
        except BabelQueueError as error:
            log.warning("what is still held comes back when its lease expires: %s", error)
        self._session.close()

    def _before_settling(self, settlement: Settlement) -> None:
        self._isolated.end(settlement.delivery, settlement.action is not Action.RELEASE)
        if self._receives:
            self._receives.explain([settlement])

    def _renew(self) -> None:
        while not self._closed.wait(min(self._session.renew_every / 2, 1)):
            self._keep_up()

    def _keep_up(self) -> None:
        try:
            self.dispatcher.announce(self._session.settle())
            self._session.renew()
        except BabelQueueError as error:
            log.warning("%r is unavailable: %s", self._session.queue, error)


class Message:
    """A received message. Each way of settling it returns once the broker has confirmed that."""

    def __init__(self, call: Call, data: dict[str, Any], receiver: Receiver) -> None:
        self._call = call
        self._receiver = receiver
        self.is_concluded = False
        envelope = call.envelope
        self.urn = envelope.job
        self.data = data
        self.meta = envelope.meta
        self.trace_id = envelope.trace_id
        self.attempts = envelope.attempts
        self.headers = dict(call.delivery.headers)

    def ack(self) -> None:
        self._settle(Settlement(Action.ACK, self._call.delivery))

    def release(self, delay: float | timedelta = 0) -> None:
        """Give it back, without using an attempt."""
        wait = seconds("delay", delay)
        self._settle(Settlement(Action.RELEASE, self._call.delivery, delay=wait))

    def dead_letter(self, why: str) -> None:
        if self._call.is_settled:
            raise LeaseLostError("the message was settled already")
        rejection = safe_error(Reject(why), self._call)
        self._settle(self._receiver.dispatcher.failed(self._call, rejection))

    def _settle(self, settlement: Settlement) -> None:
        self._receiver.settle_now(self._call, settlement)
        self.is_concluded = True

    def __repr__(self) -> str:
        return f"<Message {self.meta.get('id')!r} ({self.urn!r})>"


class Receiving:
    """Gives a `Message`, or None after the timeout.

    The block takes the place of a handler: entering it takes the middleware's steps up to `Run`,
    and leaving it takes the rest and settles the message, unless the block has done that.
    """

    def __init__(self, receiver: Receiver, timeout: float, at_most_once: bool) -> None:
        self._receiver = receiver
        self._timeout = timeout
        self._at_most_once = at_most_once
        self._is_cancelled = False
        self._lock = threading.Lock()
        self._delivery: Delivery | None = None
        self._message: Message | None = None

    def __enter__(self) -> Message | None:
        run_steps(self._enter(), _no_handler)
        return self._message

    def __exit__(self, kind: object, error: BaseException | None, frames: Any) -> None:
        run_steps(self._leave(error), _no_handler)

    async def __aenter__(self) -> Message | None:
        await run_steps_async(self._enter(), _no_handler)
        return self._message

    async def __aexit__(self, kind: object, error: BaseException | None, frames: Any) -> None:
        await run_steps_async(self._leave(error), _no_handler)

    def _enter(self) -> Steps:
        deadline = time.monotonic() + self._timeout
        try:
            while not self._message and (yield partial(self._reserve, deadline)):
                if settlement := (yield from self._open()):
                    self._delivery = None
                    yield partial(self._receiver.settle_eventually, settlement)
        except BaseException:
            with self._lock:
                self._is_cancelled = True
            self._release()
            raise

    def _reserve(self, deadline: float) -> bool:
        """This may outlast a cancelled caller, and must then give back what it gets."""
        timeout = max(deadline - time.monotonic(), 0)
        delivery = self._receiver.reserve(timeout, lambda: self._is_cancelled)
        with self._lock:
            self._delivery, is_cancelled = delivery, self._is_cancelled
        if is_cancelled:
            self._release()
        return delivery is not None

    def _release(self) -> None:
        with self._lock:
            delivery, self._delivery = self._delivery, None
        if delivery:
            self._receiver.settle_eventually(Settlement(Action.RELEASE, delivery))

    def _open(self) -> Steps:
        """Set the message, or return the settlement of a delivery that the block may not see."""
        assert self._delivery
        dispatcher = self._receiver.dispatcher
        call = dispatcher.begin(self._delivery)
        if isinstance(call, Settlement):
            return call
        self._token = current_call.set(call)
        self._steps = dispatcher.steps(call, self._at_most_once)
        try:
            run = yield from _until_run(self._steps, self._steps.send, None)
        except BaseException as error:
            current_call.reset(self._token)
            if not isinstance(error, Exception):
                raise
            return dispatcher.failed(call, error)
        self._message = Message(call, run.data, self._receiver)
        return None

    def _leave(self, error: BaseException | None) -> Steps:
        if not (message := self._message):
            return
        call, dispatcher, steps = message._call, self._receiver.dispatcher, self._steps
        frames = None if error is None else error.__traceback__
        # The middleware may put another error in its place, while the block's own goes on.
        recorded = None
        try:
            yield from _until_run(steps, steps.send if error is None else steps.throw, error)
        except BaseException as raised:
            recorded = raised
        current_call.reset(self._token)
        if message.is_concluded:
            settle: Callable[[], None] | None = None
        elif recorded is None or isinstance(recorded, Exception):
            settle = partial(self._conclude, dispatcher, call, recorded)
        else:  # Ctrl-C, an exit or a cancellation is no fault of the message.
            settle = self._release
        try:
            if settle:
                yield settle
        finally:
            if error is not None:
                error.with_traceback(frames)

    def _conclude(self, dispatcher: Dispatcher, call: Call, error: BaseException | None) -> None:
        settlement = dispatcher.succeeded(call) if error is None else dispatcher.failed(call, error)
        self._receiver.settle_eventually(settlement)


def _until_run(steps: Steps, resume: Callable[[Any], Any], value: Any) -> Steps:
    """Pass on the steps that block. Returns the next `Run`, or None if there is none."""
    while True:
        try:
            step = resume(value)
        except StopIteration:
            return None
        if isinstance(step, Run):
            return step
        try:
            resume, value = steps.send, (yield step)
        except BaseException as error:
            resume, value = steps.throw, error


def _no_handler(data: object) -> None:
    raise AssertionError("the block of `receive` is the handler")
