"""Spans for one handler or one publish, named as the other BabelQueue SDKs name them."""

from typing import Any

from opentelemetry.trace import SpanKind, Tracer

from babelqueue.app import BabelQueue
from babelqueue.core import steps
from babelqueue.core.context import current_call, headers_from_context
from babelqueue.core.signatures import Handler
from babelqueue.envelope.text import well_formed
from babelqueue.otel import attributes, propagation, spans


def wrap_handler(tracer: Tracer, handler: Handler) -> Handler:
    """`handler`, inside a consumer span."""

    def traced(data: Any, meta: dict[str, Any], envelope: dict[str, Any]) -> steps.Steps:
        trace_id = envelope.get("trace_id")
        span = tracer.start_span(
            f"process {attributes.text(envelope.get('job'))}",
            propagation.consumer_parent(headers_from_context(), trace_id),
            SpanKind.CONSUMER,
            _operation(_current_system(), "process", meta.get("queue"))
            | attributes.of_delivery(meta, trace_id, envelope.get("attempts")),
        )
        with spans.as_current(span):
            return (yield steps.Run(data))

    return steps.wrap_handler(handler, traced)


def publish(
    tracer: Tracer, app: BabelQueue, urn: str, data: Any, *, queue: str | None = None
) -> str:
    """`app.publish`, inside a producer span that the message carries with it."""
    call = current_call.get()
    trace_id = well_formed(call.envelope.trace_id) if call else None
    span = tracer.start_span(
        f"publish {attributes.text(urn)}",
        propagation.producer_parent(trace_id),
        SpanKind.PRODUCER,
        _operation(app.transport.traits.system, "publish", urn),
    )
    with spans.as_current(span):
        message_id = app.publish(
            urn,
            data,
            queue=queue,
            trace_id=propagation.envelope_trace_id(trace_id, span),
            headers=propagation.headers_of(span) if app.transport.traits.headers else None,
        )
        span.set_attribute(attributes.MESSAGE_ID, message_id)
        return message_id


def _current_system() -> str:
    """A wrapped handler that is called directly, as in a test, has no broker."""
    call = current_call.get()
    return call.session.transport.traits.system if call else "babelqueue"


def _operation(system: str, name: str, destination: object) -> attributes.Attributes:
    return {
        attributes.SYSTEM: system,
        "messaging.operation": name,
        attributes.QUEUE: attributes.text(destination),
    }
