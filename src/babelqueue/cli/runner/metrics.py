"""The app's OpenTelemetry metrics as Prometheus text, for one process or several."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from babelqueue import BabelQueue
from babelqueue.cli.runner.status_reports import MetricFamily
from babelqueue.exceptions import missing_extra

try:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import REGISTRY, Metric, generate_latest
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise missing_extra("/metrics", error.name, "metrics") from error

from babelqueue.otel.instrumentation import measure_app


def measure(app: BabelQueue) -> Callable[[], list[MetricFamily]]:
    measure_app(app, MeterProvider([PrometheusMetricReader()]))
    return _collect


def exposition(by_process: Mapping[int, Sequence[MetricFamily]]) -> bytes:
    merged: dict[str, Metric] = {}
    for process, families in by_process.items():
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            metric = merged.setdefault(family.name, empty)
            for name, labels, value in family.samples:
                metric.add_sample(name, labels | {"process": str(process)}, value)
    return generate_latest(_StaticCollector(merged.values()))


def _collect() -> list[MetricFamily]:
    return [
        MetricFamily(
            m.name, m.documentation, m.type, [(s.name, s.labels, s.value) for s in m.samples]
        )
        for m in REGISTRY.collect()
    ]


class _StaticCollector(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics
