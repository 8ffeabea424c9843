"""Every queue's counts and health, and the charts of them all."""

from babelqueue.admin.history import read_history
from babelqueue.admin.overview import Overview
from babelqueue.web.charts import Chart, bar_chart
from babelqueue.web.context import Context, View
from babelqueue.web.pages import activity

MAX_QUEUES = 100
_MAX_SPARKLINES = 20
_SPARKLINE_MINUTES = 24


def show(context: Context) -> View:
    app, name = context.app, context.request.query.get("q")
    charts = activity.start_reading(context, context.queues)
    known = context.known_queues(context.queues)
    matching = [queue for queue in known if name.lower() in queue.name.lower()]
    shown = matching[:MAX_QUEUES]
    overview, charted = context.overview_of(shown).value_if_ready(), charts()
    names = tuple(queue.name for queue in shown)

    def sparkline(queue: str) -> Chart:
        periods = read_history(app, queue).periods[-_SPARKLINE_MINUTES:]
        return bar_chart([(it.start, it.totals.runs) for it in periods], str, str)

    sparklines = None
    if charted and len(names) <= _MAX_SPARKLINES:
        sparklines = context.from_store(
            ("sparklines", names), lambda: {it: sparkline(it) for it in names}, 10
        )()
    values = {
        "overview": overview or Overview.uncounted(shown),
        "left_out": len(matching) - len(shown),
        "activity": charted,
        "sparklines": sparklines,
        "q": name,
    }
    view = View("overview.html", values)
    if not overview:
        view.wait_for_counts()
    return view
