"""An app's counters and histograms, labelled by queue and URN."""

import time
from collections.abc import Container

from opentelemetry.metrics import Meter

from babelqueue.otel import attributes
from babelqueue.transports.messages import Outgoing, Settlement
from babelqueue.worker.hooks import Event
from babelqueue.worker.routes import Call

OTHER = "_OTHER"
MOST_SENT_URNS = 100
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)


class Metrics:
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
        self._retried = meter.create_counter(
            "babelqueue.retried.messages", "{message}", "Failures that will run again"
        )
        self._dead = meter.create_counter(
            "babelqueue.dead_lettered.messages", "{message}", "Dead letters"
        )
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

    def sent(self, message: Outgoing, error: BaseException | None) -> None:
        urn = message.summary.urn
        if len(self._sent_urns) < MOST_SENT_URNS:
            self._sent_urns.add(urn)
        self._sent.add(1, self._labels("send", message.queue, urn, error))

    def delivered(self, queue: str, outcome: Call | Settlement) -> None:
        envelope = outcome.envelope if isinstance(outcome, Call) else None
        labels = self._labels("process", queue, envelope.job if envelope else "")
        self._consumed.add(1, labels)
        if envelope and not envelope.attempts and (made := envelope.meta.get("created_at")):
            # The producer's clock may be ahead of ours.
            self._queue_time.record(max(time.time() - made / 1000, 0), labels)

    def handled(self, queue: str, urn: str, seconds: float, error: BaseException | None) -> None:
        self._handler_time.record(seconds, self._labels("process", queue, urn, error))

    def retried(self, event: Event) -> None:
        self._retried.add(1, self._labels("process", event.queue, event.urn))

    def dead(self, event: Event) -> None:
        self._dead.add(1, self._labels("process", event.queue, event.urn))

    def _labels(
        self, operation: str, queue: str, urn: str, error: BaseException | None = None
    ) -> attributes.Attributes:
        labels = attributes.operation(self._system, operation, queue)
        is_known = urn in self._handled_urns or urn in self._sent_urns
        labels[attributes.URN] = urn if is_known else OTHER
        if error is not None:
            labels[attributes.ERROR_TYPE] = type(error).__qualname__
        return labels
