"""Confirmed publishing. All threads share one channel, and so the broker's writes to disk."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pika.spec import Basic

from babelqueue.core.batching import BATCH_BYTES, batches_within
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import PublishError
from babelqueue.transports.amqp.connections import Channel, Connection, Reply
from babelqueue.transports.amqp.delays import Router
from babelqueue.transports.amqp.errors import BrokerError, DisconnectedError, UnroutableError
from babelqueue.transports.amqp.hosts import Hosts
from babelqueue.transports.amqp.mapping import AmqpMessage

Problems = dict[int, BrokerError]
"""Why each message, by its position, is not confirmed."""

_BATCH_MESSAGES = 1_000


class _Batch:
    """Messages that are written together, and what the broker has said of them.

    The timeout is for one batch, so that a call may have any number. A large message goes alone,
    since the broker ends the whole batch if it is too large.
    """

    reply: Reply

    def __init__(self, routed: dict[int, tuple[str, AmqpMessage]]) -> None:
        self.routed = routed
        """Each message and its exchange, by position."""
        self.answered: set[int] = set()
        self.problems: Problems = {}


def _plan(messages: dict[int, AmqpMessage], router: Router) -> tuple[list[_Batch], Problems]:
    """The batches, and the messages whose queues could not be declared."""
    routed: dict[int, tuple[str, AmqpMessage]] = {}
    problems: Problems = {}
    refusals: dict[tuple[str, bool], BrokerError] = {}
    for position, message in messages.items():
        route = message.queue, bool(message.delay)
        if route in refusals:
            problems[position] = refusals[route]
            continue
        try:
            routed[position] = router.route(message), message
        except BrokerError as error:
            problems[position] = refusals[route] = error
    router.wait_until_saved()
    cut = batches_within(routed, lambda at: len(messages[at].body), _BATCH_MESSAGES, BATCH_BYTES)
    return [_Batch({at: routed[at] for at in positions}) for positions in cut], problems


class _ConfirmingChannel(Channel):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._published = 0
        self._unconfirmed: dict[int, tuple[_Batch, int]] = {}
        self.tell(lambda: self.raw.add_on_return_callback(self._on_return))
        self.call("confirm_delivery", self._on_confirm)

    def publish(self, batch: _Batch) -> Problems:
        try:
            self.ask(lambda reply: self._write(batch, reply))
        except BrokerError as error:
            return dict.fromkeys(batch.routed.keys() - batch.answered, error) | batch.problems
        return batch.problems

    def _write(self, batch: _Batch, reply: Reply) -> None:
        batch.reply = reply
        for position, (exchange, message) in batch.routed.items():
            self.raw.basic_publish(exchange, message.queue, message.body, message.properties, True)
            self._published += 1
            self._unconfirmed[self._published] = batch, position

    def _on_return(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        # A return has no number, and is followed by a confirmation as if all were well.
        for batch, position in self._unconfirmed.values():
            message = batch.routed[position][1]
            if message.body == body and message.queue == method.routing_key:
                batch.problems[position] = UnroutableError("the queue was deleted")

    def _on_confirm(self, frame: Any) -> None:
        method, last = frame.method, frame.method.delivery_tag
        tags = list(takewhile(last.__ge__, self._unconfirmed)) if method.multiple else [last]
        refused = isinstance(method, Basic.Nack)
        for tag in tags:
            batch, position = self._unconfirmed.pop(tag)
            if refused:
                batch.problems[position] = BrokerError(
                    "RabbitMQ refused the message; if the queue is full, consume from it or raise "
                    "its length limit, and otherwise check that its node is up"
                )
            batch.answered.add(position)
            if len(batch.answered) == len(batch.routed):
                batch.reply(None)


class Publisher:
    """Has a connection of its own, which a resource alarm can block while consumers go on."""

    _session: tuple[_ConfirmingChannel, Router] | None
    _failure: BrokerError | None

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._forget()
        reset_after_fork(self._forget)

    def send(self, messages: Sequence[AmqpMessage]) -> None:
        """As `publish`, but raises unless all are confirmed."""
        if messages and (problems := self.publish(messages)):
            first = min(problems)
            why = f"could not publish to {messages[first].queue!r}: {problems[first]}"
            raise PublishError(why, sorted(problems))

    def publish(
        self,
        messages: Sequence[AmqpMessage],
        before_each_attempt: Callable[[], None] = lambda: None,
    ) -> Problems:
        """Tries once more where the connection had ended, or the queue had gone, unnoticed."""
        before_each_attempt()
        problems = self.attempt(dict(enumerate(messages)))
        again = {
            position: messages[position]
            for position in sorted(problems)
            if isinstance(problems[position], DisconnectedError | UnroutableError)
        }
        if not again:
            return problems
        before_each_attempt()
        return {at: why for at, why in problems.items() if at not in again} | self.attempt(again)

    def attempt(self, messages: dict[int, AmqpMessage]) -> Problems:
        """Tries once."""
        try:
            channel, topology = self._connect()
        except BrokerError as error:
            return dict.fromkeys(messages, error)
        batches, problems = _plan(messages, topology)
        for batch in batches:
            if channel.error and not channel.connection.error:
                # The broker closed it over one batch, which must not stop the others.
                with suppress(BrokerError):
                    channel = self._connect()[0]
            problems |= channel.publish(batch)
        if problems:
            topology.forget()
        return problems

    def topology(self) -> Router:
        return self._connect()[1]

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session[0].connection.close()

    def __del__(self) -> None:
        # The connection's thread would otherwise keep it open for good.
        if self._session:
            self._session[0].connection.hang_up()

    def _connect(self) -> tuple[_ConfirmingChannel, Router]:
        failure = self._failure
        with self._lock:
            if self._failure and self._failure is not failure:
                raise self._failure  # Threads in line share one timeout.
            try:
                if self._session is None or self._session[0].connection.error:
                    connection = self._hosts.connect()
                    self._session = _ConfirmingChannel(connection), Router(connection)
                elif self._session[0].error:
                    self._session = (
                        _ConfirmingChannel(self._session[0].connection),
                        self._session[1],
                    )
            except BrokerError as error:
                self._failure = error
                raise
            return self._session

    @property
    def _lock(self) -> threading.Lock:
        # Made on first use. gunicorn's gevent worker patches after it forks, and a lock from
        # before then would block every greenlet, the one that holds it included.
        return self._locks.get("session") or self._locks.setdefault("session", threading.Lock())

    def _forget(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._session = None
        self._failure = None
