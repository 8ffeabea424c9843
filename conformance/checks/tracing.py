"""Checks of trace propagation, with OpenTelemetry's own SDK, on `memory://`."""

from functools import partial

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from babelqueue import BabelQueue, otel
from conformance.case import Case, compare
from conformance.checks.recording import RecordingTransport
from conformance.checks.worker import QUEUE, URN, consume


def consumed(case: Case) -> None:
    tracer, exporter = _recording_tracer()
    with RecordingTransport() as memory:
        memory.publish(QUEUE, case.body(), headers=case.take("headers", {}))
        seen = consume(memory, QUEUE, wrap=partial(otel.wrap_handler, tracer))
    compare("the number of handler calls", 1, seen["calls"])
    (span,) = exporter.get_finished_spans()
    case.observe(
        trace_id=trace.format_trace_id(span.context.trace_id),
        parent_id=span.parent and trace.format_span_id(span.parent.span_id),
        tracestate=span.context.trace_state.to_header(),
    )


def published(case: Case) -> None:
    tracer, _ = _recording_tracer()
    current = trace.SpanContext(
        int(case.take("trace_id"), 16),
        span_id=1,
        is_remote=True,
        trace_state=trace.TraceState.from_header([case.take("tracestate", "")]),
    )
    with RecordingTransport() as memory, trace.use_span(trace.NonRecordingSpan(current)):
        otel.publish(tracer, BabelQueue(transport=memory), URN, {})
    case.observe(headers=dict(memory.sent[0].headers), body=memory.sent[0].body)


def _recording_tracer() -> tuple[trace.Tracer, InMemorySpanExporter]:
    exporter, provider = InMemorySpanExporter(), TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("conformance"), exporter
