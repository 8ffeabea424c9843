"""An app's counters and histograms, labelled by queue and URN."""

import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from opentelemetry.metrics import Meter

from babelqueue.core.context import Call, Skip
from babelqueue.core.messages import Action, Duplicates, Outgoing, Settlement
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.steps import Steps
from babelqueue.exceptions import Snooze, unconfirmed
from babelqueue.otel import attributes

OTHER = "_OTHER"
MAX_SENT_URNS = 100
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)


class Metrics(Middleware):
    """Anyone can put any URN in a queue, so only those that the app knows become labels."""

    def __init__(self, meter: Meter, system: str, handled_urns: Container[str]) -> None:
        self._system = system
        self._handled_urns = handled_urns
        self._sent_urns: set[str] = set()
        self._sent = meter.create_counter(
            "messaging.client.sent.messages", "{message}", "Messages sent to the broker"
        )
        self._consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Deliveries, retries included"
        )
        retried = meter.create_counter(
            "babelqueue.retried.messages", "{message}", "Failures that will run again"
        )
        dead = meter.create_counter(
            "babelqueue.dead_lettered.messages", "{message}", "Dead letters"
        )
        self._expired = meter.create_counter(
            "babelqueue.expired.messages", "{message}", "Messages dropped because their ttl ended"
        )
        self._counters = {Action.RETRY: retried, Action.DEAD_LETTER: dead}
        self._handler_time = meter.create_histogram(
            "messaging.process.duration",
            "s",
            "Time in the handler",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._queue_time = meter.create_histogram(
            "babelqueue.queue.duration",
            "s",
            "Time from publishing to the first attempt",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )

    def published(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        for position, (message, failure) in enumerate(with_failures(messages, error)):
            if position in duplicates:
                continue
            urn = message.summary.urn
            if len(self._sent_urns) < MAX_SENT_URNS:
                self._sent_urns.add(urn)
            self._sent.add(1, self._labels("send", message.queue, urn, failure))

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        envelope, queue = call.envelope, call.session.queue
        labels = self._labels("process", queue, envelope.job)
        self._consumed.add(1, labels)
        if not envelope.attempts and (made := envelope.meta.get("created_at")):
            # The producer's clock may be ahead of ours.
            self._queue_time.record(max(time.time() - made / 1000, 0), labels)
        started = time.perf_counter()
        try:
            return (yield from proceed(data))
        except BaseException as error:
            labels = self._labels("process", queue, envelope.job, error)
            raise
        finally:
            self._handler_time.record(time.perf_counter() - started, labels)

    def settled(self, queue: str, settlements: Sequence[Settlement]) -> None:
        for each in settlements:
            if each.error and not each.cause:  # No handler saw it, as with poison.
                self._consumed.add(1, self._labels("process", queue, ""))
            if counter := self._expired if each.is_expired else self._counters.get(each.action):
                counter.add(1, self._labels("process", queue, each.summary().urn))

    def _labels(
        self, operation: str, queue: str, urn: str, error: BaseException | None = None
    ) -> attributes.Attributes:
        labels = attributes.operation(self._system, operation, queue)
        is_known = urn in self._handled_urns or urn in self._sent_urns
        labels[attributes.URN] = urn if is_known else OTHER
        if error is not None and not isinstance(error, Snooze | Skip):
            labels[attributes.ERROR_TYPE] = type(error).__qualname__
        return labels


def with_failures(
    messages: Sequence[Outgoing], error: BaseException | None
) -> Iterator[tuple[Outgoing, BaseException | None]]:
    """Each message of a send, with the error unless the broker confirmed that one."""
    failed = set(unconfirmed(error, len(messages))) if error is not None else ()
    for position, message in enumerate(messages):
        yield message, error if position in failed else None
