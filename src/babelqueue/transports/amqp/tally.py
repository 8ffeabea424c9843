"""Counts the lapses of suspects that ran alone, which RabbitMQ's redelivery mark cannot tell.

A worker that dies writes nothing, so each run is noted beforehand and the note is withdrawn when
the run ends. The notes are empty messages, in a queue that is named after the suspect.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pika import BasicProperties

from babelqueue.core.messages import Delivery
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.projection import PERSISTENT, Parcel
from babelqueue.transports.amqp.publisher import Publisher

log = logging.getLogger("babelqueue.rabbitmq")


class Tally:
    """For one run of one suspect. If the broker refuses it, the suspect runs all the same."""

    def __init__(self, publisher: Publisher, queue: str, suspect: Delivery) -> None:
        self.suspect = suspect
        self.lapses = 0
        """Earlier runs that never ended."""
        self._publisher = publisher
        self._queue = queue
        digest = hashlib.sha256(queue.encode() + b"\0" + suspect.body).hexdigest()
        self._name = f"babelqueue.lapses.{digest[:32]}"

    def begin_run(self) -> None:
        with self._warning_of_failure():
            self.lapses = self._publisher.topology().declare_notes(self._name)
            self._note(1)

    def end_run(self, *, will_run_again: bool) -> None:
        with self._warning_of_failure():
            topology = self._publisher.topology()
            topology.delete_queue(self._name)
            if will_run_again and self.lapses:
                topology.declare_notes(self._name)
                self._note(self.lapses)

    def _note(self, runs: int) -> None:
        note = Parcel(self._name, b"", BasicProperties(delivery_mode=PERSISTENT))
        # Never resent: a note that arrived twice would count a lapse that did not happen.
        for problem in self._publisher.attempt(dict.fromkeys(range(runs), note)).values():
            raise problem

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            log.warning("could not count the lapses of a suspect on %r: %s", self._queue, error)
