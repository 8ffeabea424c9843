"""Sends for `apublish`. Calls that arrive during one send are batched into the next.

It has threads of its own, so that a silent broker cannot use up the event loop's.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, copy_context
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.core.batching import take_batch
from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing
from babelqueue.core.middleware import Chain
from babelqueue.core.threads import ThreadPool, long_calls
from babelqueue.exceptions import BusyError, PublishError, QueueFull
from babelqueue.transports.base import Transport

_ROOM_CHECK = 0.1
"""Seconds that one request waits for room before the timeouts of those behind it are checked."""

_hook_threads = ThreadPool("babelqueue-hook", 32)


class _Request(Struct):
    """One call of `apublish`."""

    messages: Sequence[Outgoing]
    context: Context
    done: "asyncio.Future[None]"
    started: float
    duplicates: Duplicates = NO_DUPLICATES
    error: BaseException | None = None

    def size(self) -> int:
        return len(self.messages[0].body) * len(self.messages)

    def time_left(self) -> float:
        """How much longer it may wait for room in its queue."""
        options = self.messages[0].options
        return self.started + options.timeout - time.monotonic() if options else math.inf


class AsyncBatcher:
    """Each queue has its own thread, so that one which refuses messages holds up no other."""

    def __init__(self, transport: Transport, middlewares: Chain) -> None:
        self._transport = transport
        self._middlewares = middlewares
        self._waiting: dict[str, deque[_Request]] = {}
        self._lock = threading.Lock()

    async def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        done = asyncio.get_running_loop().create_future()
        request = _Request(messages, copy_context(), done, time.monotonic())
        queue = messages[0].queue
        with self._lock:
            if queue not in self._waiting:
                long_calls.start(partial(self._serve, queue))
                self._waiting[queue] = deque()
            self._waiting[queue].append(request)
        await request.done
        if request.error:
            raise request.error
        return request.duplicates

    def _serve(self, queue: str) -> None:
        while requests := self._next_batch(queue):
            began, first = time.monotonic(), requests[0]
            if (options := first.messages[0].options) and options.max_pending:
                self._send_when_room(queue, first)
            elif options:
                self._send_alone(first, 0)
            else:
                self._send_together(requests)
            if isinstance(first.error, BusyError):
                self._fail_older(queue, began, first.error)
            self._report(requests)

    def _send_together(self, requests: list[_Request]) -> None:
        try:
            self._transport.send([message for each in requests for message in each.messages])
        except BaseException as error:
            _assign_error(error, requests)

    def _send_when_room(self, queue: str, request: _Request) -> None:
        while True:
            time_left = request.time_left()
            self._send_alone(request, max(0, min(time_left, _ROOM_CHECK)))
            is_last_try = time_left <= _ROOM_CHECK
            if is_last_try or not isinstance(request.error, QueueFull):
                return
            for overdue in self._take(queue, lambda each: each.time_left() <= 0):
                self._send_alone(overdue, 0)
                self._report([overdue])
            if request.done.cancelled():
                return

    def _send_alone(self, request: _Request, timeout: float) -> None:
        request.error = None
        attempt = [
            replace(each, options=each.options and replace(each.options, timeout=timeout))
            for each in request.messages
        ]
        try:
            request.duplicates = self._transport.send(attempt) or NO_DUPLICATES
        except BaseException as error:
            request.error = error

    def _fail_older(self, queue: str, began: float, error: BusyError) -> None:
        """Requests that were waiting when a send began have now waited out the busy timeout too."""
        older = self._take(queue, lambda request: request.started <= began)
        _assign_error(error, older)
        self._report(older)

    def _take(self, queue: str, is_wanted: Callable[[_Request], bool]) -> list[_Request]:
        taken: list[_Request] = []
        left: deque[_Request] = deque()
        with self._lock:
            for request in self._waiting[queue]:
                if not request.done.cancelled():
                    (taken if is_wanted(request) else left).append(request)
            self._waiting[queue] = left
        return taken

    def _report(self, requests: list[_Request]) -> None:
        if self._middlewares.confirmed:
            self._confirm(requests)
        if not any(each.may_block for each in self._middlewares.members):
            self._finish(requests)
            return
        for request in requests:  # A user's hook may block, or wait for a later publish.
            _hook_threads.submit(self._finish, [request])

    def _confirm(self, requests: list[_Request]) -> None:
        """All at once, so that the middleware can batch its own writes."""
        together: list[Outgoing] = []
        try:
            for each in requests:
                if each.error or each.duplicates:
                    self._middlewares.confirm(each.messages, each.duplicates, each.error)
                else:
                    together += each.messages
            self._middlewares.confirm(together, NO_DUPLICATES, None)
        except BaseException as error:
            _assign_error(error, requests)

    def _finish(self, requests: list[_Request]) -> None:
        for each in requests:
            try:
                for published in self._middlewares.published:
                    each.context.run(published, each.messages, each.duplicates, each.error)
            except BaseException as error:
                each.error = error
        _wake(requests)

    def _next_batch(self, queue: str) -> list[_Request]:
        with self._lock:
            if not (requests := take_batch(_pop_batchable(self._waiting[queue]), _Request.size)):
                del self._waiting[queue]
        return requests


def _pop_batchable(waiting: deque[_Request]) -> Iterator[_Request]:
    """A request with enqueue options goes alone, since its refusal would fail a whole batch."""
    is_first = True
    while waiting and (is_first or not waiting[0].messages[0].options):
        if not (request := waiting.popleft()).done.cancelled():
            yield request
            if request.messages[0].options:
                return
            is_first = False


def _assign_error(error: BaseException, requests: list[_Request]) -> None:
    """Fail only the requests whose messages are unconfirmed, each with its own positions."""
    unconfirmed = set(error.unconfirmed) if isinstance(error, PublishError) else set()
    first = 0
    for request in requests:
        if not unconfirmed or len(requests) == 1:
            request.error = error
        elif own := [at for at in range(len(request.messages)) if first + at in unconfirmed]:
            request.error = PublishError(str(error), own)
        first += len(request.messages)


def _wake(requests: list[_Request]) -> None:
    def finish(loop: asyncio.AbstractEventLoop) -> None:
        for request in requests:
            if request.done.get_loop() is loop and not request.done.cancelled():
                request.done.set_result(None)

    for loop in {request.done.get_loop() for request in requests}:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(finish, loop)
