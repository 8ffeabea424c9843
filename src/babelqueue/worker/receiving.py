"""Pull consumption: the caller asks for one message at a time, under the worker's own rules."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any, Protocol

from babelqueue.exceptions import (
    BabelQueueError,
    ConsumerLostError,
    LeaseLostError,
    Reject,
    seconds,
)
from babelqueue.transports.messages import Action, Delivery, Settlement
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.holdings import Holdings
from babelqueue.worker.hooks import Hooks, Watch
from babelqueue.worker.routes import Call, current_call

log = logging.getLogger("babelqueue.worker")

_TURN = 0.02
"""Threads share the consumer, so none waits on the broker for longer at a time."""


class PayloadRules(Protocol):
    """The app's `schemas=`."""

    def opened(self, urn: str, data: dict[str, Any], call: Call) -> dict[str, Any]: ...
    def safe_error(self, error: BaseException, call: Call) -> BaseException: ...


class Receiver:
    """One queue's consumer, with a thread that renews whatever callers hold."""

    def __init__(
        self, holdings: Holdings, dispatcher: Dispatcher, hooks: Hooks, rules: PayloadRules | None
    ) -> None:
        self._hooks = hooks
        self._rules = rules
        self.dispatcher = dispatcher
        self._holdings = holdings
        self._closed = threading.Event()
        self._polling = threading.Lock()
        threading.Thread(target=self._renew, name="babelqueue-renew", daemon=True).start()

    def take(
        self, timeout: float, at_most_once: bool, cancelled: Callable[[], bool]
    ) -> "Message | None":
        deadline = time.monotonic() + timeout
        while True:
            remaining = max(deadline - time.monotonic(), 0)
            try:
                reserved = self._reserve(min(remaining, _TURN), patience=max(remaining, 5 * _TURN))
            except ConsumerLostError:
                self._holdings.close()
                raise
            if not reserved and (not remaining or cancelled()):
                return None
            for delivery in reserved:
                outcome = self._open(delivery, at_most_once and not cancelled())
                if isinstance(outcome, Message):
                    return outcome
                self.settle_eventually(outcome)

    def watch(self, call: Call) -> Watch | None:
        observer = self._hooks.observer
        return observer.handling(self._holdings.queue, call) if observer else None

    def safe_error(self, error: BaseException, call: Call) -> BaseException:
        return self._rules.safe_error(error, call) if self._rules else error

    def _open(self, delivery: Delivery, acknowledge: bool) -> "Message | Settlement":
        call = self.dispatcher.begin(delivery)
        if isinstance(call, Settlement):
            return call
        urn, data = call.envelope.job, call.envelope.data
        try:
            data = self._rules.opened(urn, data, call) if self._rules else data
            if acknowledge:
                call.acknowledge_first()
        except Exception as error:
            return self.dispatcher.failed(call, error)
        return Message(call, data, self)

    def _reserve(self, wait: float, patience: float) -> list[Delivery]:
        # One caller polls at a time, so that an ack waits for one turn and not for everybody's.
        if not self._polling.acquire(timeout=min(patience, 1)):
            return []
        try:
            return self._holdings.reserve(1, wait)
        finally:
            self._polling.release()

    def settle_eventually(self, settlement: Settlement) -> None:
        """Now, or else from the renewing thread, as a worker would."""
        self._holdings.add([settlement])
        self._keep_up()

    def close(self) -> None:
        self._closed.set()
        try:
            self._holdings.release_everything()
        except BabelQueueError as error:
            log.warning("what is still held comes back when its lease lapses: %s", error)
        self._holdings.close()

    def _renew(self) -> None:
        while not self._closed.wait(min(self._holdings.renew_every / 2, 1)):
            self._keep_up()

    def _keep_up(self) -> None:
        try:
            self._holdings.settle()
            self._holdings.renew()
        except BabelQueueError as error:
            log.warning("%r is unavailable: %s", self._holdings.queue, error)
            if isinstance(error, ConsumerLostError):
                self._holdings.close()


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
        self._receiver.dispatcher.succeeded(self._call)

    def release(self, delay: float | timedelta = 0) -> None:
        """Give it back, without using an attempt."""
        wait = seconds("delay", delay)
        self._settle(Settlement(Action.RELEASE, self._call.delivery, delay=wait))

    def dead_letter(self, why: str) -> None:
        if self._call.is_settled:
            raise LeaseLostError("the message was settled already")
        rejection = self._receiver.safe_error(Reject(why), self._call)
        self._settle(self._receiver.dispatcher.failed(self._call, rejection))

    def _settle(self, settlement: Settlement) -> None:
        self._call.settle_now(settlement)
        self.is_concluded = True

    def __repr__(self) -> str:
        return f"<Message {self.meta.get('id')!r} ({self.urn!r})>"


class Receiving:
    """Gives a `Message`, or None after the timeout.

    Leaving the block settles the message as a handler's return or exception would, unless the
    block has settled it.
    """

    def __init__(self, receiver: Receiver, timeout: float, at_most_once: bool) -> None:
        self._receiver = receiver
        self._timeout = timeout
        self._at_most_once = at_most_once
        self._cancelled = False
        self._lock = threading.Lock()
        self._message: Message | None = None

    def __enter__(self) -> Message | None:
        self._take()
        return self._enter()

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        self._settle(self._leave(error))

    async def __aenter__(self) -> Message | None:
        import asyncio

        try:
            await asyncio.to_thread(self._take)
        except asyncio.CancelledError as cancellation:
            with self._lock:
                self._cancelled = True
            self._settle(cancellation)
            raise
        return self._enter()

    async def __aexit__(self, kind: object, error: BaseException | None, frames: Any) -> None:
        import asyncio

        await asyncio.shield(asyncio.to_thread(self._settle, self._leave(error)))

    def _take(self) -> None:
        message = self._receiver.take(self._timeout, self._at_most_once, lambda: self._cancelled)
        with self._lock:
            if not self._cancelled:
                self._message, message = message, None
        if message:
            self._receiver.settle_eventually(Settlement(Action.RELEASE, message._call.delivery))

    def _enter(self) -> Message | None:
        call = self._message._call if self._message else None
        self._watch = self._receiver.watch(call) if call else None
        self._token = current_call.set(call)
        return self._message

    def _leave(self, error: BaseException | None) -> BaseException | None:
        """The error to record. The block's own goes on to the caller."""
        if self._message and isinstance(error, Exception):
            error = self._receiver.safe_error(error, self._message._call)
        if self._watch:
            if isinstance(error, Exception):
                self._watch.failed(error)
            self._watch.end()
        current_call.reset(self._token)
        return error

    def _settle(self, error: BaseException | None) -> None:
        if self._message is None or self._message.is_concluded:
            return
        call, dispatcher = self._message._call, self._receiver.dispatcher
        if error is None:
            settlement = dispatcher.succeeded(call)
        elif isinstance(error, Exception):
            frames = error.__traceback__
            settlement = dispatcher.failed(call, error)
            error.with_traceback(frames)
        else:  # Ctrl-C, an exit or a cancellation is no fault of the message.
            settlement = Settlement(Action.RELEASE, call.delivery)
        self._receiver.settle_eventually(settlement)
