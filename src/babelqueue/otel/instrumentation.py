"""`instrument`: spans and metrics for everything that an app publishes and handles."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple
from opentelemetry import context
from opentelemetry.metrics import MeterProvider, get_meter
from opentelemetry.trace import (
    Span,
    SpanKind,
    Tracer,
    TracerProvider,
    get_tracer,
    set_span_in_context,
)

from babelqueue import __version__
from babelqueue.app import BabelQueue
from babelqueue.core.context import Call
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.core.middleware import Draft, Encode, Middleware, Proceed
from babelqueue.core.steps import Steps
from babelqueue.exceptions import BabelQueueError, ConfigurationError
from babelqueue.otel import attributes, propagation, spans
from babelqueue.otel.metrics import Metrics, with_failures
from babelqueue.transports.base import Transport


def instrument(
    app: BabelQueue,
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Trace and measure `app` from now on. The providers default to the global ones."""
    if any(isinstance(each, _Tracing) for each in app.middlewares.members):
        raise ConfigurationError("this app is instrumented already; call instrument once")
    tracer = get_tracer("babelqueue", __version__, tracer_provider)
    app.middlewares.add(_Tracing(tracer, app.transport))
    measure_app(app, meter_provider)


def measure_app(app: BabelQueue, meter_provider: MeterProvider | None) -> None:
    """Send the app's metrics to this provider, even if its own code has instrumented it."""
    meter = get_meter("babelqueue", __version__, meter_provider)
    app.middlewares.add(Metrics(meter, app.transport.traits.system, app.routes))


class _Traced(Outgoing, gc=False):
    """Its span ends once it is sent, so a publish that is rolled back leaves none."""

    span: Span | None = None


class _Tracing(Middleware):
    def __init__(self, tracer: Tracer, transport: Transport) -> None:
        self._tracer = tracer
        self._transport = transport
        self._system = transport.traits.system

    def publishing(self, draft: Draft, encode: Encode) -> list[Outgoing]:
        urn, queue, trace_id = draft.urn, draft.queue, draft.trace_id
        span = self._tracer.start_span(
            f"send {queue}",
            propagation.producer_parent(trace_id),
            SpanKind.PRODUCER,
            attributes.operation(self._system, "send", queue)
            | {attributes.URN: attributes.text(urn)},
        )
        draft.trace_id = propagation.envelope_trace_id(trace_id, span)
        try:
            messages = encode(draft)
        except Exception as error:
            spans.end(span, error)
            raise
        headers = propagation.headers_of(span) if self._transport.traits.headers else {}
        return [self._traced(message, span, headers) for message in messages]

    def published(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        for position, (message, failure) in enumerate(with_failures(messages, error)):
            # The copies for subscribers share a span, which the first of them ends.
            if isinstance(message, _Traced) and message.span and message.span.is_recording():
                id = duplicates.get(position, message.summary.id)
                message.span.set_attribute(attributes.MESSAGE_ID, id)
                message.span.set_attribute(attributes.TRACE_ID, message.summary.trace_id)
                spans.end(message.span, failure)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        envelope, queue = call.envelope, call.session.queue
        span = self._tracer.start_span(
            f"process {queue}",
            propagation.consumer_parent(call.delivery.headers, envelope.trace_id),
            SpanKind.CONSUMER,
            attributes.operation(self._system, "process", queue)
            | attributes.of_delivery(envelope.meta, envelope.trace_id, envelope.attempts)
            | {attributes.URN: attributes.text(envelope.job)},
        )
        token, failure = context.attach(set_span_in_context(span)), None
        try:
            return (yield from proceed(data))
        except BaseException as error:
            failure = error
            raise
        finally:
            context.detach(token)
            spans.end(span, failure)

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
