"""Sends for coroutines. What comes while one send is under way shares the next.

It has threads of its own, so that a silent broker cannot use up the event loop's.
"""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import TYPE_CHECKING

from msgspec import Struct

from babelqueue.exceptions import PublishError
from babelqueue.transports.base import BATCH_BYTES
from babelqueue.transports.messages import Outgoing

if TYPE_CHECKING:
    from babelqueue.publishing.publisher import Publisher

_THREADS = 32


class _Order(Struct):
    """One call of `apublish`."""

    messages: Sequence[Outgoing]
    context: Context
    done: "asyncio.Future[None]"
    error: BaseException | None = None


class Courier:
    """Each queue has its own line, so that one which refuses messages holds up no other."""

    def __init__(self, publisher: "Publisher") -> None:
        self._publisher = publisher
        self._lines: dict[str, deque[_Order]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "babelqueue-courier")
        self._hook_threads = ThreadPoolExecutor(_THREADS, "babelqueue-hook")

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
            messages = [message for order in orders for message in order.messages]
            try:
                self._publisher.transport.send(messages)
            except BaseException as error:
                _share_out(error, orders)
            if "published" not in self._publisher.hooks.listeners:
                self._finish(orders)
                continue
            for order in orders:  # A user's hook may block, or wait for a later publish.
                self._hook_threads.submit(self._finish, [order])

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
                if orders and (line[0].messages[0].placement or orders[0].messages[0].placement):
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
