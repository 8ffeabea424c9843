"""The liveness, readiness and metrics of one worker process."""

import logging
from collections.abc import Callable

from msgspec import Struct

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError

log = logging.getLogger("babelqueue.worker")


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


def reporter(app: BabelQueue, *, with_metrics: bool) -> Callable[[], Report]:
    collect = None
    if with_metrics:
        try:
            from babelqueue.cli.runner.metrics import measure

            collect = measure(app)
        except ConfigurationError as error:
            log.warning("serving no metrics: %s", error)

    def report() -> Report:
        health = app.health()
        return Report(health.live, health.ready, collect() if collect else None)

    return report
