"""How a trace crosses a broker: in `traceparent`, or else in the envelope's `trace_id`."""

import hashlib
import re
from collections.abc import Mapping
from uuid import UUID

from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    TraceFlags,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from babelqueue.core.context import current_call
from babelqueue.envelope.text import BLANK, has_text

_W3C = TraceContextTextMapPropagator()
_HEX_128 = re.compile("[0-9a-fA-F]{32}")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_STAND_IN_SPAN_ID = 0xBABE1
"""A `trace_id` names no span, but only a parent can choose a new span's trace."""


def trace_id_of(trace_id: str) -> int:
    """A UUID's 16 bytes, or else the first 16 bytes of the text's SHA-256. Never 0."""
    digits = trace_id.replace("-", "")
    if _HEX_128.fullmatch(digits) and (number := int(digits, 16)):
        return number
    return int.from_bytes(hashlib.sha256(trace_id.encode(errors="surrogatepass")).digest()[:16])


def uuid_of(trace_id_int: int) -> str:
    """An OpenTelemetry trace id as an envelope's `trace_id`."""
    return str(UUID(int=trace_id_int))


def consumer_parent(headers: Mapping[str, str], trace_id: str | None) -> Context:
    """The parent that the message names, never a span that is open around the worker."""
    context = _W3C.extract(headers, Context())
    if _has_span(context) or not has_text(trace_id):
        return context
    stand_in = SpanContext(trace_id_of(trace_id), _STAND_IN_SPAN_ID, True, _SAMPLED)
    return set_span_in_context(NonRecordingSpan(stand_in), context)


def producer_parent(trace_id: str | None) -> Context | None:
    """The parent of a publish's span. None means the current span, or else a new trace."""
    if not has_text(trace_id) or _has_span(None):
        return None
    call = current_call.get()
    headers = call.delivery.headers if call and call.envelope.trace_id == trace_id else {}
    return consumer_parent(headers, trace_id.strip(BLANK))


def envelope_trace_id(chosen: str | None, span: Span) -> str | None:
    """A chain keeps the `trace_id` that it has; a new one takes the span's."""
    context = span.get_span_context()
    return chosen or (uuid_of(context.trace_id) if context.is_valid else None)


def headers_of(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    # Without an SDK, a tracer hands back the parent that it was given.
    if span.get_span_context().span_id != _STAND_IN_SPAN_ID:
        _W3C.inject(headers, set_span_in_context(span))
    return headers


def _has_span(context: Context | None) -> bool:
    return get_current_span(context).get_span_context().is_valid
