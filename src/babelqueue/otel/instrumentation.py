"""`instrument`: spans and metrics for everything that an app publishes and handles."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import astuple
from opentelemetry import context
from opentelemetry.metrics import MeterProvider, get_meter
from opentelemetry.trace import (
    NoOpTracerProvider,
    Span,
    SpanKind,
    Tracer,
    TracerProvider,
    get_tracer,
    set_span_in_context,
)

from babelqueue import __version__
from babelqueue.app import BabelQueue
from babelqueue.exceptions import BabelQueueError, ConfigurationError, PublishError
from babelqueue.otel import attributes, propagation, spans
from babelqueue.otel.metrics import Metrics
from babelqueue.transports.base import Transport
from babelqueue.transports.messages import Outgoing, Settlement
from babelqueue.worker.hooks import Make
from babelqueue.worker.routes import Call


def instrument(
    app: BabelQueue,
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Trace and measure `app` from now on. The providers default to the global ones."""
    hooks = app._hooks
    if hooks.observer:
        raise ConfigurationError("this app is instrumented already; call instrument once")
    tracer = get_tracer("babelqueue", __version__, tracer_provider)
    hooks.observer = telemetry = _Telemetry(tracer, app.transport)
    hooks.after_send.append(telemetry.sent)
    also_measure(app, meter_provider)


def also_measure(app: BabelQueue, meter_provider: MeterProvider | None) -> None:
    """Send the metrics there too, whether or not the app's own code has instrumented it."""
    hooks = app._hooks
    if not isinstance(hooks.observer, _Telemetry):
        instrument(app, tracer_provider=NoOpTracerProvider(), meter_provider=meter_provider)
        return
    meter = get_meter("babelqueue", __version__, meter_provider)
    metrics = Metrics(meter, app.transport.traits.system, app.routes)
    hooks.observer.metrics.append(metrics)
    hooks.add("retried", metrics.retried)
    hooks.add("dead", metrics.dead)


class _Traced(Outgoing, gc=False):
    """Its span ends once it is sent, so a publish that is rolled back leaves none."""

    span: Span | None = None


class _Handling:
    def __init__(self, span: Span, record: Callable[[float, BaseException | None], None]) -> None:
        self._span = span
        self._record = record
        self._error: BaseException | None = None
        self._token = context.attach(set_span_in_context(span))
        self._started = time.perf_counter()

    def failed(self, error: BaseException) -> None:
        self._error = error

    def end(self) -> None:
        error, self._error = self._error, None
        self._record(time.perf_counter() - self._started, error)
        context.detach(self._token)
        spans.end(self._span, error)


class _Telemetry:
    def __init__(self, tracer: Tracer, transport: Transport) -> None:
        self._tracer = tracer
        self.metrics: list[Metrics] = []
        self._transport = transport
        self._system = transport.traits.system

    def publishing(self, urn: str, queue: str, trace_id: str | None, make: Make) -> list[Outgoing]:
        span = self._tracer.start_span(
            f"send {queue}",
            propagation.producer_parent(trace_id),
            SpanKind.PRODUCER,
            attributes.operation(self._system, "send", queue)
            | {attributes.URN: attributes.text(urn)},
        )
        try:
            messages = make(propagation.envelope_trace_id(trace_id, span))
        except Exception as error:
            spans.end(span, error)
            raise
        headers = propagation.headers_of(span) if self._transport.traits.headers else {}
        return [self._traced(message, span, headers) for message in messages]

    def sent(self, messages: Sequence[Outgoing], error: BaseException | None) -> None:
        unconfirmed = set(error.unconfirmed) if isinstance(error, PublishError) else None
        for position, message in enumerate(messages):
            failure = error if not unconfirmed or position in unconfirmed else None
            for metrics in () if message.is_repeat else self.metrics:
                metrics.sent(message, failure)
            # The copies for subscribers share a span, which the first of them ends.
            if isinstance(message, _Traced) and message.span and message.span.is_recording():
                message.span.set_attribute(attributes.MESSAGE_ID, message.summary.id)
                message.span.set_attribute(attributes.TRACE_ID, message.summary.trace_id)
                spans.end(message.span, failure)

    def delivered(self, queue: str, outcome: Call | Settlement) -> None:
        for metrics in self.metrics:
            metrics.delivered(queue, outcome)

    def handling(self, queue: str, call: Call) -> _Handling:
        envelope = call.envelope
        span = self._tracer.start_span(
            f"process {queue}",
            propagation.consumer_parent(call.delivery.headers, envelope.trace_id),
            SpanKind.CONSUMER,
            attributes.operation(self._system, "process", queue)
            | attributes.of_delivery(envelope.meta, envelope.trace_id, envelope.attempts)
            | {attributes.URN: attributes.text(envelope.job)},
        )
        return _Handling(span, partial(self._handled, queue, envelope.job))

    def _handled(self, queue: str, urn: str, seconds: float, error: BaseException | None) -> None:
        for metrics in self.metrics:
            metrics.handled(queue, urn, seconds, error)

    def _traced(self, message: Outgoing, span: Span, headers: dict[str, str]) -> _Traced:
        traced = _Traced(*astuple(message))
        traced.span = span
        if headers and "traceparent" not in message.headers:
            traced.headers = {**headers, **message.headers}
            try:
                self._transport.check(traced)
            except BabelQueueError:  # No room, as on SQS. Tracing must not fail a publish.
                traced.headers = message.headers
        return traced
