"""The liveness, readiness and metrics of one worker process."""

from collections.abc import Callable

from msgspec import Struct

from babelqueue import BabelQueue


class MetricFamily(Struct):
    """One Prometheus metric, with each sample's name, labels and value."""

    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


class Report(Struct):
    live: bool
    ready: bool
    metrics: list[MetricFamily] | None = None


def report_on(app: BabelQueue, collect_metrics: Callable[[], list[MetricFamily]] | None) -> Report:
    health = app.health()
    return Report(health.live, health.ready, collect_metrics() if collect_metrics else None)
