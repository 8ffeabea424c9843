"""An action's count, its question, its progress or its outcome."""

import re

from babelqueue.web.context import REFRESH_MS, Context, View
from babelqueue.web.requests import bad_request

_PROGRESS_REFRESH_MS = 500


def show(context: Context) -> View:
    id, operations = context.request.query.require("id"), context.operations
    if not re.fullmatch("[0-9a-f]{24}", id):
        raise bad_request("That is not the id of an action.")
    if not (operation := operations.own(id)):
        operation = context.cache.read(("operation", id), lambda: operations.stored(id), 0).value()
    state = operation.state if operation else "asking"
    refresh_ms = {"asking": REFRESH_MS, "done": None, "failed": None}.get(
        state, _PROGRESS_REFRESH_MS
    )
    return View("operation.html", {"operation": operation}, refresh_ms, is_working=True)
