"""Sends for coroutines. What comes while one send is under way shares the next.

It has threads of its own, so that a silent broker cannot use up the event loop's.
"""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context

from msgspec import Struct

from babelqueue.exceptions import PublishError
from babelqueue.transports.base import BATCH_BYTES, Transport
from babelqueue.transports.messages import Outgoing

_QUEUES_AT_ONCE = 32

Report = Callable[[Sequence[Outgoing], BaseException | None], None]


class _Order(Struct):
    """One call of `apublish`."""

    messages: Sequence[Outgoing]
    context: Context
    done: "asyncio.Future[None]"
    error: BaseException | None = None


class Courier:
    """Each queue has its own line, so that one which refuses messages holds up no other."""

    def __init__(self, transport: Transport, report: Report) -> None:
        self._transport = transport
        self._report = report
        self._lines: dict[str, deque[_Order]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_QUEUES_AT_ONCE, "babelqueue-courier")

    async def send(self, messages: Sequence[Outgoing]) -> None:
        order = _Order(messages, copy_context(), asyncio.get_running_loop().create_future())
        queue = messages[0].queue
        with self._lock:
            if queue not in self._lines:
                self._threads.submit(self._serve, queue)
                self._lines[queue] = deque()
            self._lines[queue].append(order)
        await order.done
        if order.error:
            raise order.error

    def _serve(self, queue: str) -> None:
        while orders := self._next_batch(queue):
            try:
                self._transport.send([each for order in orders for each in order.messages])
            except BaseException as error:
                _share_out(error, orders)
            for order in orders:
                try:
                    order.context.run(self._report, order.messages, order.error)
                except BaseException as error:
                    order.error = error
            _wake(orders)

    def _next_batch(self, queue: str) -> list[_Order]:
        orders, size = [], 0
        with self._lock:
            line = self._lines[queue]
            while line and size < BATCH_BYTES:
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
