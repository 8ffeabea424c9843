"""OpenTelemetry: `instrument` a whole app, or trace single handlers and publishes by hand."""

from babelqueue.exceptions import missing_extra

try:
    from babelqueue.otel.instrumentation import instrument
    from babelqueue.otel.manual import publish, wrap_handler
    from babelqueue.otel.propagation import trace_id_of, uuid_of
except ModuleNotFoundError as error:
    raise missing_extra(__name__, "opentelemetry-api", "otel") from error

__all__ = ["instrument", "publish", "trace_id_of", "uuid_of", "wrap_handler"]
