"""Every queue's counts and health, and the charts of them all."""

from babelqueue.admin.history import read_history
from babelqueue.admin.overview import read_overview
from babelqueue.web.charts import Chart, bar_chart
from babelqueue.web.context import Context, View
from babelqueue.web.pages import activity

_MAX_SPARKLINES = 20
_SPARKLINE_MINUTES = 24


def show(context: Context) -> View:
    app, name = context.app, context.request.query.get("q")
    read = context.cache.read(
        ("overview", name), lambda: read_overview(app, context.queues, context.limits, name)
    )
    charts = activity.start_reading(context, None)
    overview, charted = read.value(), charts()
    names = tuple(queue.name for queue in overview.queues)

    def sparkline(queue: str) -> Chart:
        periods = read_history(app, queue).periods[-_SPARKLINE_MINUTES:]
        return bar_chart([(it.start, it.totals.runs) for it in periods], str, str)

    sparklines = None
    if charted and len(names) <= _MAX_SPARKLINES:
        sparklines = context.from_store(
            ("sparklines", names), lambda: {it: sparkline(it) for it in names}, 10
        )()
    values = {"overview": overview, "activity": charted, "sparklines": sparklines, "q": name}
    return View("overview.html", values)
