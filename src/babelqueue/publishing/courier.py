"""Sends for coroutines. What comes while one send is under way shares the next.

It has threads of its own, so that a silent broker cannot use up the event loop's.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Outgoing
from babelqueue.core.threads import ThreadPool, long_calls
from babelqueue.exceptions import BusyError, PublishError, QueueFull

if TYPE_CHECKING:
    from babelqueue.publishing.publisher import Publisher

_ROOM_CHECK = 0.1
"""Seconds that one call waits for room before the timeouts of those behind it are checked."""

_hook_threads = ThreadPool("babelqueue-hook", 32)


class _Order(Struct):
    """One call of `apublish`."""

    messages: Sequence[Outgoing]
    context: Context
    done: "asyncio.Future[None]"
    started: float
    error: BaseException | None = None

    def time_left(self) -> float:
        """Of its `timeout` for room in the queue."""
        placement = self.messages[0].options
        return self.started + placement.timeout - time.monotonic() if placement else math.inf


class Courier:
    """Each queue has its own line, so that one which refuses messages holds up no other."""

    def __init__(self, publisher: "Publisher") -> None:
        self._publisher = publisher
        self._lines: dict[str, deque[_Order]] = {}
        self._lock = threading.Lock()

    async def send(self, messages: Sequence[Outgoing]) -> None:
        done = asyncio.get_running_loop().create_future()
        order = _Order(messages, copy_context(), done, time.monotonic())
        queue = messages[0].queue
        with self._lock:
            if queue not in self._lines:
                long_calls.submit(self._serve, queue)
                self._lines[queue] = deque()
            self._lines[queue].append(order)
        await order.done
        if order.error:
            raise order.error

    def _serve(self, queue: str) -> None:
        while orders := self._next_batch(queue):
            began = time.monotonic()
            if self._publisher.max_pending:
                self._send_when_room(queue, *orders)
            else:
                self._send(orders)
            if isinstance(orders[0].error, BusyError):
                self._fail_older(queue, began, orders[0].error)
            self._report(orders)

    def _send(self, orders: list[_Order]) -> None:
        messages = [message for order in orders for message in order.messages]
        try:
            self._publisher.transport.send(messages)
        except BaseException as error:
            _share_out(error, orders)

    def _send_when_room(self, queue: str, order: _Order) -> None:
        while True:
            time_left = order.time_left()
            self._try_for_room(order, max(0, min(time_left, _ROOM_CHECK)))
            is_last_try = time_left <= _ROOM_CHECK
            if is_last_try or not isinstance(order.error, QueueFull):
                return
            for overdue in self._take(queue, lambda each: each.time_left() <= 0):
                self._try_for_room(overdue, 0)
                self._report([overdue])
            if order.done.cancelled():
                return

    def _try_for_room(self, order: _Order, timeout: float) -> None:
        order.error = None
        attempt = [
            replace(each, options=each.options and replace(each.options, timeout=timeout))
            for each in order.messages
        ]
        try:
            self._publisher.transport.send(attempt)
        except BaseException as error:
            order.error = error
        for message, sent in zip(order.messages, attempt, strict=True):
            message.is_repeat = sent.is_repeat

    def _fail_older(self, queue: str, began: float, error: BusyError) -> None:
        """Calls that were waiting when a send began have now waited out the busy timeout too."""
        older = self._take(queue, lambda order: order.started <= began)
        _share_out(error, older)
        self._report(older)

    def _take(self, queue: str, is_wanted: Callable[[_Order], bool]) -> list[_Order]:
        taken: list[_Order] = []
        left: deque[_Order] = deque()
        with self._lock:
            for order in self._lines[queue]:
                if not order.done.cancelled():
                    (taken if is_wanted(order) else left).append(order)
            self._lines[queue] = left
        return taken

    def _report(self, orders: list[_Order]) -> None:
        if not any(each.may_block for each in self._publisher.middlewares.members):
            self._finish(orders)
            return
        for order in orders:  # A user's hook may block, or wait for a later publish.
            _hook_threads.submit(self._finish, [order])

    def _finish(self, orders: list[_Order]) -> None:
        for order in orders:
            try:
                order.context.run(self._publisher.announce, order.messages, order.error)
            except BaseException as error:
                order.error = error
        _wake(orders)

    def _next_batch(self, queue: str) -> list[_Order]:
        orders: list[_Order] = []
        size = 0
        with self._lock:
            line = self._lines[queue]
            while line and size < BATCH_BYTES:
                # A placement may be refused, and would take its whole batch with it.
                if orders and (line[0].messages[0].options or orders[0].messages[0].options):
                    break
                if not (order := line.popleft()).done.cancelled():
                    orders.append(order)
                    size += len(order.messages[0].body) * len(order.messages)
            if not orders:
                del self._lines[queue]
        return orders


def _share_out(error: BaseException, orders: list[_Order]) -> None:
    """Each caller hears only of its own messages."""
    unconfirmed = set(error.unconfirmed) if isinstance(error, PublishError) else set()
    first = 0
    for order in orders:
        if not unconfirmed or len(orders) == 1:
            order.error = error
        elif own := [at for at in range(len(order.messages)) if first + at in unconfirmed]:
            order.error = PublishError(str(error), own)
        first += len(order.messages)


def _wake(orders: list[_Order]) -> None:
    def finish(loop: asyncio.AbstractEventLoop) -> None:
        for order in orders:
            if order.done.get_loop() is loop and not order.done.cancelled():
                order.done.set_result(None)

    for loop in {order.done.get_loop() for order in orders}:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(finish, loop)
