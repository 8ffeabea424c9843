"""Ends spans, with as much of an error as is safe to export."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span, StatusCode, use_span

from babelqueue.core.cleartext import safe_error
from babelqueue.core.context import Skip, current_call
from babelqueue.envelope.records import text_of
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import Snooze
from babelqueue.otel import attributes

_MOST_TRACEBACK_CHARACTERS = 16_000


@contextmanager
def as_current(span: Span) -> Iterator[None]:
    """For code that may have seen decrypted fields. The span ends with the block."""
    failure = None
    try:
        with use_span(span, record_exception=False, set_status_on_exception=False):
            yield
    except Exception as error:
        failure = safe_error(error, current_call.get())
        raise
    finally:
        end(span, failure)


def end(span: Span, error: BaseException | None) -> None:
    if error is not None and not isinstance(error, Snooze | Skip) and span.is_recording():
        kind, why = type(error).__qualname__, text_of(error)
        # A publish's error is chained to one that its handler caught, which may quote cleartext.
        call = current_call.get()
        lines = traceback.format_exception(error, chain=not (call and call.plaintexts))
        frames = bounded("".join(lines), _MOST_TRACEBACK_CHARACTERS)
        span.set_attribute(attributes.ERROR_TYPE, kind)
        span.set_status(StatusCode.ERROR, why)
        # Not record_exception, which sets no bounds and fails if the error's __str__ does.
        span.add_event(
            "exception",
            {"exception.type": kind, "exception.message": why, "exception.stacktrace": frames},
        )
    span.end()
