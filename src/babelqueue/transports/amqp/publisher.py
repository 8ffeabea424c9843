"""Confirmed publishing. All threads share one channel, and so the broker's writes to disk."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import pika
from pika.spec import Basic

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import PublishError
from babelqueue.transports.amqp.delays import Router
from babelqueue.transports.amqp.errors import BrokerError, DisconnectedError, UnroutableError
from babelqueue.transports.amqp.links import Channel, Link, Reply
from babelqueue.transports.amqp.projection import Parcel

Problems = dict[int, BrokerError]
"""Why each message, by its position, is not confirmed."""

_FLIGHT_MESSAGES = 1_000


class _Flight:
    """Messages that are written together, and what the broker has said of them.

    The timeout is for one flight, so that a batch may be of any size. A large message flies alone,
    since the broker ends the whole flight if it is too large.
    """

    reply: Reply

    def __init__(self) -> None:
        self.routed: dict[int, tuple[str, Parcel]] = {}
        self.bytes = 0
        self.answered: set[int] = set()
        self.problems: Problems = {}

    def has_room_for(self, parcel: Parcel) -> bool:
        return len(self.routed) < _FLIGHT_MESSAGES and self.bytes + len(parcel.body) <= BATCH_BYTES


def _plan(parcels: dict[int, Parcel], topology: Router) -> tuple[list[_Flight], Problems]:
    """The flights, and the messages whose way could not be declared."""
    flights: list[_Flight] = []
    problems: Problems = {}
    refusals: dict[tuple[str, bool], BrokerError] = {}
    for position, parcel in parcels.items():
        way = parcel.queue, bool(parcel.delay)
        if way in refusals:
            problems[position] = refusals[way]
            continue
        try:
            exchange = topology.route(parcel)
        except BrokerError as error:
            problems[position] = refusals[way] = error
            continue
        if not flights or not flights[-1].has_room_for(parcel):
            flights.append(_Flight())
        flights[-1].routed[position] = exchange, parcel
        flights[-1].bytes += len(parcel.body)
    topology.wait_until_saved()
    return flights, problems


class _ConfirmingChannel(Channel):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._published = 0
        self._unconfirmed: dict[int, tuple[_Flight, int]] = {}
        self.tell(lambda: self.raw.add_on_return_callback(self._on_return))
        self.call("confirm_delivery", self._on_confirm)

    def fly(self, flight: _Flight) -> Problems:
        try:
            self.ask(lambda reply: self._write(flight, reply))
        except BrokerError as error:
            return dict.fromkeys(flight.routed.keys() - flight.answered, error) | flight.problems
        return flight.problems

    def _write(self, flight: _Flight, reply: Reply) -> None:
        flight.reply = reply
        for position, (exchange, parcel) in flight.routed.items():
            self.raw.basic_publish(exchange, parcel.queue, parcel.body, parcel.properties, True)
            self._published += 1
            self._unconfirmed[self._published] = flight, position

    def _on_return(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        # A return has no number, and is followed by a confirmation as if all were well.
        for flight, position in self._unconfirmed.values():
            parcel = flight.routed[position][1]
            if parcel.body == body and parcel.queue == method.routing_key:
                flight.problems[position] = UnroutableError("the queue was deleted")

    def _on_confirm(self, frame: Any) -> None:
        method, last = frame.method, frame.method.delivery_tag
        tags = list(takewhile(last.__ge__, self._unconfirmed)) if method.multiple else [last]
        refused = isinstance(method, Basic.Nack)
        for tag in tags:
            flight, position = self._unconfirmed.pop(tag)
            if refused:
                flight.problems[position] = BrokerError(
                    "RabbitMQ refused the message; if the queue is full, consume from it or raise "
                    "its length limit, and otherwise check that its node is up"
                )
            flight.answered.add(position)
            if len(flight.answered) == len(flight.routed):
                flight.reply(None)


class Publisher:
    """Has a connection of its own, which a resource alarm can block while consumers go on."""

    _session: tuple[_ConfirmingChannel, Router] | None
    _failure: BrokerError | None

    def __init__(self, parameters: pika.URLParameters) -> None:
        self._parameters = parameters
        self._forget()
        reset_after_fork(self._forget)

    def send(self, parcels: Sequence[Parcel]) -> None:
        """As `publish`, but raises unless all are confirmed."""
        if parcels and (problems := self.publish(parcels)):
            first = min(problems)
            why = f"could not publish to {parcels[first].queue!r}: {problems[first]}"
            raise PublishError(why, sorted(problems))

    def publish(
        self, parcels: Sequence[Parcel], before_each_attempt: Callable[[], None] = lambda: None
    ) -> Problems:
        """Tries once more where the connection had ended, or the queue had gone, unnoticed."""
        before_each_attempt()
        problems = self.attempt(dict(enumerate(parcels)))
        again = {
            position: parcels[position]
            for position in sorted(problems)
            if isinstance(problems[position], DisconnectedError | UnroutableError)
        }
        if not again:
            return problems
        before_each_attempt()
        return {at: why for at, why in problems.items() if at not in again} | self.attempt(again)

    def attempt(self, parcels: dict[int, Parcel]) -> Problems:
        """Tries once."""
        try:
            channel, topology = self._connect()
        except BrokerError as error:
            return dict.fromkeys(parcels, error)
        flights, problems = _plan(parcels, topology)
        for flight in flights:
            if channel.error and not channel.link.error:
                # The broker closed it over one flight, which must not stop the others.
                with suppress(BrokerError):
                    channel = self._connect()[0]
            problems |= channel.fly(flight)
        if problems:
            topology.forget()
        return problems

    def topology(self) -> Router:
        return self._connect()[1]

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session[0].link.close()

    def __del__(self) -> None:
        # The connection's thread would otherwise keep it open for good.
        if self._session:
            self._session[0].link.hang_up()

    def _connect(self) -> tuple[_ConfirmingChannel, Router]:
        failure = self._failure
        with self._lock:
            if self._failure and self._failure is not failure:
                raise self._failure  # Threads in line share one timeout.
            try:
                if self._session is None or self._session[0].link.error:
                    link = Link(self._parameters)
                    self._session = _ConfirmingChannel(link), Router(link)
                elif self._session[0].error:
                    self._session = _ConfirmingChannel(self._session[0].link), self._session[1]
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
