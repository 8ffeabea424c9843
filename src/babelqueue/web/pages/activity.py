"""The charts of throughput, failures and wait, which the overview and each queue have."""

from collections.abc import Callable
from dataclasses import dataclass

from babelqueue.admin.history import History, read_history
from babelqueue.admin.text import brief_duration
from babelqueue.web.charts import Chart, bar_chart
from babelqueue.web.context import Context
from babelqueue.web.formatting import compact

FRESH_FOR = 4.0


@dataclass(frozen=True)
class Activity:
    span: str
    history: History
    handled: Chart
    failed: Chart
    waited: Chart


def start_reading(context: Context, queues: tuple[str, ...]) -> Callable[[], Activity | None]:
    """For all queues if none is named."""
    span = context.request.query.choice("span", ("hour", "day"))

    def load() -> Activity:
        history = read_history(context.app, queues, span)
        periods = [(period.start, period.totals) for period in history.periods]
        return Activity(
            span,
            history,
            bar_chart([(at, it.handled) for at, it in periods], "{:,} handled".format, compact),
            bar_chart([(at, it.failed) for at, it in periods], "{:,} failed".format, compact),
            bar_chart([(at, it.mean_wait) for at, it in periods], _seconds, _scale, least_top=0.01),
        )

    return context.from_store(("activity", queues, span), load, FRESH_FOR)


def _seconds(seconds: float) -> str:
    return brief_duration(seconds) or ""


def _scale(seconds: float) -> str:
    return f"{compact(seconds * 1000)}ms" if seconds < 1 else f"{compact(seconds)}s"
