"""Each page reads through the cache and returns a `View`. None of them changes anything."""

from collections.abc import Callable

from babelqueue.web.context import Context, View
from babelqueue.web.pages import failures, jobs, message, operation, overview, queue

PAGES: dict[str, Callable[[Context], View]] = {
    "": overview.show,
    "queue": queue.show,
    "failures": failures.show,
    "message": message.show,
    "workers": jobs.show_workers,
    "schedules": jobs.show_schedules,
    "batches": jobs.show_batches,
    "operation": operation.show,
}
