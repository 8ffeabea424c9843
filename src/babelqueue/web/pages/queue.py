"""One queue's messages in one state, by page or by search."""

import math
from dataclasses import dataclass
from typing import Any

from babelqueue.admin import browsing
from babelqueue.admin.overview import Overview
from babelqueue.admin.queues import KnownQueue
from babelqueue.web import streams
from babelqueue.web.context import QUICK_REFRESH_MS, REFRESH_MS, Context, View
from babelqueue.web.pages import activity
from babelqueue.web.pages.failures import FILTERS, selection_in
from babelqueue.web.pages.message import for_display, payload_of

STATES = ("ready", "delayed", "in_flight", "dead", "expired", "finished")
PAGE_SIZE = 25
MAX_SEARCHED = 250_000
"""A search stops after this many messages, and offers to go on."""
_PREVIEW_CHARACTERS = 160


@dataclass(frozen=True)
class Found:
    rows: list[tuple[browsing.Details, str]]
    """Each message, without its body, and the start of its payload."""
    cursor: str | None
    looked_at: int

    @property
    def has_ended(self) -> bool:
        return not self.cursor or len(self.rows) >= PAGE_SIZE or self.looked_at >= MAX_SEARCHED


def show(context: Context) -> View:
    query, listed = context.request.query, browsing.states(context.app)
    name, state = query.require("name"), query.choice("state", STATES)
    charts = activity.start_reading(context, (context.check_queue(name),))
    queue = context.known_queue(name)
    counts = context.overview_of([queue])
    fields = tuple(it for it in browsing.FIELDS if it != "payload" or not context.hide_payloads)
    field = query.choice("in", ("any", *fields))
    filters = {key: query.get(key) for key in FILTERS if state == "dead" and query.get(key)}
    values: dict[str, Any] = {
        "state": state,
        "states": [it for it in STATES if it in listed or it in STATES[:4]],
        "is_listed": state in listed,
        "cost": context.unasked_cost(state),
        "fields": fields,
        "field": field,
        "q": query.get("q").strip(),
        "filters": filters,
        "after": query.get("after"),
        "found": None,
    }
    view = View("queue.html", values)
    if state in listed and not values["cost"]:
        stream = _find(context, queue, state, fields if field == "any" else (field,), filters)
        values["found"] = found = stream.shown
        view.refresh_ms = REFRESH_MS if stream.latest.has_ended else QUICK_REFRESH_MS
        view.is_working = not found.has_ended
        view.read = math.inf if found.has_ended else found.looked_at
    overview = (
        counts.value(context.patience) if context.has_asked_to_look else counts.value_if_ready()
    )
    if not overview:
        view.wait_for_counts()
    values |= {"queue": (overview or Overview.uncounted([queue])).queues[0], "activity": charts()}
    return view


def _find(
    context: Context,
    queue: KnownQueue,
    state: str,
    fields: tuple[str, ...],
    filters: dict[str, str],
) -> streams.Stream[Found]:
    query, app = context.request.query, context.app_for(queue)
    text, after = query.get("q").strip(), query.get("after") or None
    selection = selection_in(context, query) if filters else None

    def step(earlier: Found | None) -> Found:
        earlier = earlier or Found([], after, 0)
        paging: dict[str, Any] = {"cursor": earlier.cursor, "limit": PAGE_SIZE - len(earlier.rows)}
        if state != "dead":
            paging["use_attempts"] = context.has_asked_to_look
        if selection:
            listing = browsing.select(
                app, queue.name, selection, seconds=context.step_seconds, **paging
            )
        elif text:
            listing = browsing.search(
                app, queue.name, state, text, fields=fields, seconds=context.step_seconds, **paging
            )
        else:
            listing = browsing.page(app, queue.name, state, **paging)
        rows = [
            (for_display(it, context.hide_payloads), _preview(context, it))
            for it in listing.messages
        ]
        return Found(earlier.rows + rows, listing.cursor, earlier.looked_at + listing.looked_at)

    key = "messages", queue.name, state, text, fields, after, *filters.items()
    return streams.advance(context.cache, key, step).value(context.patience)


def _preview(context: Context, message: browsing.Details) -> str:
    return "" if context.hide_payloads else payload_of(message)[: _PREVIEW_CHARACTERS + 1]
