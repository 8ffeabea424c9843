import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from babelqueue import BabelQueue, otel
from tests.support import QUICK_RETRIES


class Sdk:
    def __init__(self):
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        self._tracers = TracerProvider(shutdown_on_exit=False)
        self._tracers.add_span_processor(SimpleSpanProcessor(self._spans))
        self._meters = MeterProvider([self._metrics], shutdown_on_exit=False)
        self.tracer = self._tracers.get_tracer("test")

    def instrument(self, app):
        otel.instrument(app, tracer_provider=self._tracers, meter_provider=self._meters)
        return app

    def spans(self, prefix=""):
        return [span for span in self._spans.get_finished_spans() if span.name.startswith(prefix)]

    def points(self, name):
        (resource,) = self._metrics.get_metrics_data().resource_metrics
        metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
        return [point for each in metrics if each.name == name for point in each.data.data_points]


@pytest.fixture
def sdk():
    return Sdk()


@pytest.fixture
def app():
    with BabelQueue("memory://", queue="orders", **QUICK_RETRIES) as app:
        yield app
