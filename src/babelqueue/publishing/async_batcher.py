"""Sends for `apublish`. Calls that arrive during one send are batched into the next.

It has threads of its own, so that a silent broker cannot use up the event loop's. Handing a
message to a thread and back costs more than a nearby broker's reply, so while calls come one at a
time, the event loop writes the message itself if the transport can do so without blocking. A thread
takes over as soon as anything but a prompt confirmation follows.
"""

import asyncio
import contextlib
import math
import os
import sys
import threading
import time
from collections import defaultdict, deque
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
from babelqueue.transports.base import StartedSend, Transport

_ROOM_CHECK = 0.1
"""Seconds that one request waits for room before the timeouts of those behind it are checked."""

_LOOP_WAIT = 0.25
"""Seconds after which a thread waits for the reply, under the transport's own timeouts."""
_CALLS_ALONE = 3
"""After this many calls in a row that overlapped no other, the event loop sends."""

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
        self._on_loop: dict[str, tuple[_Request, StartedSend]] = {}
        """For a queue that has no thread, the request whose reply an event loop is awaiting."""
        self._calls_alone = 0
        self._lock = threading.Lock()

    async def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        done = asyncio.get_running_loop().create_future()
        request = _Request(messages, copy_context(), done, time.monotonic())
        queue = messages[0].queue
        with self._lock:
            if (waiting := self._waiting.get(queue)) is None:
                is_on_loop = self._begin(queue, request)
            else:
                waiting.append(request)
                is_on_loop, self._calls_alone = False, 0
        await (self._await_reply(queue, request) if is_on_loop else done)
        if request.error:
            raise request.error
        return request.duplicates

    def _begin(self, queue: str, request: _Request) -> bool:
        """For a queue with no thread. True if the message is written; else a thread has it."""
        if queue in self._on_loop:
            self._move_to_thread(queue)
            self._calls_alone = 0
        else:
            self._calls_alone += 1
            if self._may_send_on_loop(request) and (
                started := self._transport.start_send(request.messages[0])
            ):
                self._on_loop[queue] = request, started
                return True
            long_calls.start(partial(self._serve, queue))
            self._waiting[queue] = deque()
        self._waiting[queue].append(request)
        return False

    def _may_send_on_loop(self, request: _Request) -> bool:
        return (
            self._calls_alone > _CALLS_ALONE
            and len(request.messages) == 1
            and not request.messages[0].options
            and not (self._middlewares.confirmed or self._middlewares.published)  # They may block.
            and sys.platform != "win32"  # Its default loop cannot watch a socket.
        )

    async def _await_reply(self, queue: str, request: _Request) -> None:
        try:
            await asyncio.sleep(0)  # Other tasks get their turn, and the reply often comes by then.
            if self._finish_on_loop(queue, request):
                return
            with contextlib.suppress(OSError):  # With no descriptor to spare, a thread waits.
                await self._until_readable(queue, request)
            if self._finish_on_loop(queue, request):
                return
        finally:
            # First without the lock: the garbage collector may run this on a thread that holds it.
            if self._started(queue, request):
                with self._lock:
                    if self._started(queue, request):
                        self._move_to_thread(queue)
        await request.done

    def _started(self, queue: str, request: _Request) -> StartedSend | None:
        """None once the request has finished, or a thread has taken over."""
        awaited = self._on_loop.get(queue)
        return awaited[1] if awaited and awaited[0] is request else None

    def _finish_on_loop(self, queue: str, request: _Request) -> bool:
        with self._lock:
            if (started := self._started(queue, request)) and started.finish_if_confirmed():
                del self._on_loop[queue]
                return True
        return False

    async def _until_readable(self, queue: str, request: _Request) -> None:
        """Or until a thread has finished the request, or `_LOOP_WAIT` has passed."""
        with self._lock:
            if not (started := self._started(queue, request)):
                return
            # A copy, since a thread that takes over may close the socket.
            descriptor = os.dup(started.fileno())
        loop = request.done.get_loop()
        woken = loop.create_future()

        def wake(*_: object) -> None:
            if not woken.done():
                woken.set_result(None)

        request.done.add_done_callback(wake)
        timer = loop.call_later(_LOOP_WAIT, wake)
        try:
            loop.add_reader(descriptor, wake)
            await woken
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
            os.close(descriptor)

    def _move_to_thread(self, queue: str) -> None:
        long_calls.start(partial(self._finish_and_serve, queue, *self._on_loop[queue]))
        del self._on_loop[queue]
        self._waiting[queue] = deque()

    def _finish_and_serve(self, queue: str, request: _Request, started: StartedSend) -> None:
        try:
            if not started.finish():
                self._send_together([request])
        except BaseException as error:
            request.error = error
        self._report([request])
        self._serve(queue)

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
        if not self._middlewares.published:
            _wake(requests)
        elif not any(each.may_block for each in self._middlewares.members):
            self._finish(requests)
        else:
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
    def finish(futures: "list[asyncio.Future[None]]") -> None:
        for done in futures:
            if not done.cancelled():
                done.set_result(None)

    by_loop = defaultdict(list)
    for request in requests:
        by_loop[request.done.get_loop()].append(request.done)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(finish, futures)
