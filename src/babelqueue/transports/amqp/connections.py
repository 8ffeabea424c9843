"""A connection and its channels, for any thread to use.

One thread at a time, the driver, runs pika's I/O loop. Handing a request to another thread costs
more than a publish does, so if there is no driver, the caller becomes it. Otherwise the caller
queues its request for the driver, and the connection's own thread finishes whatever is left.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, cast

import pika
from pika.spec import Basic

from babelqueue.transports.amqp.errors import BrokerError, DisconnectedError, explain

Reply = Callable[[Any], None]

_TICK = 0.2
"""How often an idle connection sends heartbeats, and the driver checks its timeout."""
_HANDOVER = 0.002
"""How long a caller waits to take over from a driver that is finishing."""


class _Answer:
    """A value or a `BrokerError`. The first to be given stands."""

    value: Any

    def __init__(self) -> None:
        self.is_given = False
        self.pending = threading.Lock()
        self.pending.acquire()

    def give(self, value: Any) -> None:
        if not self.is_given:
            self.value, self.is_given = value, True
            self.pending.release()


class _Requests:
    """Requests to the driver, which fail when their connection or channel does."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.error: BrokerError | None = None
        self._awaited: set[_Answer] = set()

    def ask(self, start: Callable[[Reply], object]) -> Any:
        """Have the driver run `start`, and wait until the function that it is given is called."""
        answer = _Answer()
        self._awaited.add(answer)  # Before the check, so that no failure falls between the two.
        try:
            self.check()
            self.connection.complete(lambda: self.error or start(answer.give), answer)
        finally:
            self._awaited.discard(answer)
        if isinstance(answer.value, BrokerError):
            self.check()
        return answer.value

    def tell(self, action: Callable[[], object]) -> None:
        """Have the driver run `action`, unless this has failed by then."""
        self.connection.schedule(lambda: self.error or action())

    def check(self) -> None:
        if self.error:
            raise type(self.error)(str(self.error), self.error.code)

    def fail(self, error: BrokerError) -> None:
        self.error = self.error or error
        for answer in self._awaited.copy():
            answer.give(error)

    def _on_close(self, _source: object, error: BaseException) -> None:
        self.fail(explain(error))


class Connection(_Requests):
    """An open connection. Heartbeats flow whatever the other threads do.

    If it `listens` for what the broker pushes, its own thread never stops driving.
    """

    def __init__(self, parameters: pika.URLParameters, *, listens: bool = False) -> None:
        super().__init__(self)
        self.channels: set[Channel] = set()
        self._timeout = cast(float, parameters.socket_timeout)
        self._listens = listens
        self._alarm: str | None = None
        self._is_blocked = self._has_ended = False
        self._driving = threading.Lock()
        self._ending = threading.RLock()  # A destructor may hang up from any thread, at any time.
        # Looked up now, since gevent may have replaced the class after this module was imported.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._actions: deque[Callable[[], object]] = deque()
        self._underway: set[_Answer] = set()
        self.raw = pika.SelectConnection(parameters, None, self._on_close, self._on_close)
        self.raw.add_on_connection_blocked_callback(self._on_alarm)
        self.raw.add_on_connection_unblocked_callback(self._on_alarm)
        self._loop = self.raw.ioloop
        self._loop.activate_poller()
        self._tick()
        threading.Thread(target=self._run, name="babelqueue-amqp", daemon=True).start()
        self.ask(self._await_opening)

    def complete(self, action: Callable[[], object], answer: _Answer) -> None:
        """Run `action` and wait for `answer`, or raise after the timeout."""
        if self._is_blocked:
            raise self._give_up()
        drives = not self._has_work() and self._driving.acquire(timeout=_HANDOVER)
        try:
            self._underway.add(answer)
            if drives:
                deadline = time.monotonic() + self._timeout
                self._actions.append(action)
                self._perform()
                self._drive(lambda: not answer.is_given and time.monotonic() < deadline)
            else:
                self.schedule(action)
                answer.pending.acquire(timeout=self._timeout)
        finally:
            self._underway.discard(answer)
            if drives:
                self._driving.release()
        if not answer.is_given:
            raise self._give_up()

    def schedule(self, action: Callable[[], object]) -> None:
        with self._ending:
            if not self._has_ended:
                self._actions.append(action)
                self._loop.add_callback_threadsafe(self._perform)
        if not self._listens and self._wakeups.empty():
            self._wakeups.put(None)

    def close(self) -> None:
        self.hang_up()
        with suppress(BrokerError):
            self.ask(lambda _: None)  # The end of the connection is the only answer.

    def hang_up(self) -> None:
        """Begin to close, without waiting."""
        self.tell(self._hang_up)

    def fail(self, error: BrokerError) -> None:
        super().fail(error)
        for channel in list(self.channels):
            channel.fail(error)

    def _give_up(self) -> BrokerError:
        """Drop a connection that does not answer, unless an alarm blocks it, and say why."""
        silence = f"RabbitMQ did not answer within {self._timeout:g} s"
        if alarm := self._alarm:
            # The broker reads what it was sent once the alarm ends, so a retry would duplicate it.
            self._is_blocked = True
            self.tell(self._forget_ended_alarm)
            return BrokerError(f"{silence}, and blocks publishers: {alarm}")
        error = BrokerError(silence)
        self.error = self.error or error  # At once, so that the next request gets a new connection.
        self.schedule(lambda: self._abort(error))
        return error

    def _on_alarm(self, _connection: object, frame: Any) -> None:
        self._alarm = getattr(frame.method, "reason", None)
        self._forget_ended_alarm()

    def _forget_ended_alarm(self) -> None:
        if not self._alarm:
            self._is_blocked = False

    def _await_opening(self, reply: Reply) -> None:
        if self.raw.is_open:
            reply(None)
        else:
            self.raw.add_on_open_callback(reply)

    def _hang_up(self) -> None:
        if self._alarm:
            self._abort(DisconnectedError("the connection was closed"))
        elif self.raw.is_open:
            self.raw.close()

    def _abort(self, error: BrokerError) -> None:
        self.fail(error)
        if self.raw.is_open or self.raw.is_closing:
            # `close` would wait for the broker's answer, and pika has no public way not to.
            self.raw._terminate_stream(error)
        elif not self.raw.is_closed:
            self.raw.close()

    def _abort_after(self, error: BaseException) -> None:
        # Only the error's type, since its text may quote a message.
        self._abort(DisconnectedError(f"the connection was ended by {type(error).__name__}"))

    def _perform(self) -> None:
        while self._actions:
            try:
                self._actions.popleft()()
            except BaseException as error:
                self._abort_after(error)
                if not isinstance(error, Exception):
                    raise

    def _drive(self, goes_on: Callable[[], object]) -> None:
        try:
            while goes_on() and not self.raw.is_closed:
                self._loop.poll()
                self._loop.process_timeouts()
        except BaseException as error:  # such as Ctrl-C, which may leave half a frame
            self._abort_after(error)
            raise

    def _tick(self) -> None:
        self._loop.call_later(_TICK, self._tick)

    def _has_work(self) -> bool:
        if self._listens or not self.raw.is_open:
            return True
        return not all(answer.is_given for answer in self._underway.copy())

    def _drive_while_needed(self) -> None:
        turned = _Answer()
        self._loop.call_later(0, lambda: turned.give(None))
        self._drive(lambda: not turned.is_given or self._has_work())

    def _run(self) -> None:
        while not self.raw.is_closed:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=0 if self._listens else _TICK)
            with self._driving, suppress(Exception):
                self._drive_while_needed()
        with self._driving, self._ending:
            self._has_ended = True
            self._loop.close()


class Channel(_Requests):
    """An open channel. Only the driver may touch `raw`."""

    raw: Any

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._on_empty: Reply = lambda _: None
        connection.ask(self._open)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Close it, which requeues what it holds."""
        with suppress(BrokerError):
            self.ask(lambda _: self.raw.close())  # The end of the channel is the only answer.

    def call(self, method: str, *arguments: object, **options: object) -> Any:
        """The broker's answer to one of pika's channel methods."""
        return self.ask(
            lambda reply: getattr(self.raw, method)(*arguments, **options, callback=reply)
        ).method

    def get(self, name: str) -> tuple[Any, Any, bytes] | None:
        """The method, properties and body of a queue's first message, if it has one."""

        def start(reply: Reply) -> None:
            self._on_empty = lambda _: reply(None)
            self.raw.basic_get(name, lambda _, *message: reply(message))

        message: tuple[Any, Any, bytes] | None = self.ask(start)
        return message

    def requeue_all(self) -> None:
        self.tell(lambda: self.raw.basic_nack(0, multiple=True))
        self.round_trip()

    def round_trip(self) -> None:
        """Return once the broker has read all that was sent. Later subscriptions have no limit."""
        self.call("basic_qos")

    def fail(self, error: BrokerError) -> None:
        self.connection.channels.discard(self)
        if isinstance(error, DisconnectedError):
            # The connection fails first, so that a thread which wakes opens no channel on it.
            self.connection.fail(error)
        super().fail(error)

    def _open(self, reply: Reply) -> None:
        self.connection.channels.add(self)
        self.raw = self.connection.raw.channel(on_open_callback=reply)
        self.raw.add_on_close_callback(self._on_close)
        self.raw.add_callback(lambda frame: self._on_empty(frame), [Basic.GetEmpty], one_shot=False)
