"""Dead letters of every queue, grouped by error."""

import math
import time
from dataclasses import dataclass
from typing import Any

from babelqueue.admin import failures
from babelqueue.admin.overview import dead_letter_owners, queues_with_dead_letters
from babelqueue.admin.queues import KnownQueue
from babelqueue.web import streams
from babelqueue.web.cache import Read
from babelqueue.web.context import QUICK_REFRESH_MS, REFRESH_MS, Context, View
from babelqueue.web.requests import Fields, bad_request

FILTERS = ("urn", "reason", "error", "group")
DEPTHS = ("100000", "2000000")
"""How many of each queue's dead letters are grouped: at first, and when more are asked for."""
MAX_ROWS = 100


@dataclass(frozen=True)
class Grouped:
    queues: list[KnownQueue]
    by_queue: dict[str, failures.Grouping]
    depth: int

    @property
    def unfinished(self) -> list[KnownQueue]:
        return [
            queue
            for queue in self.queues
            if not (it := self.by_queue.get(queue.name))
            or (it.cursor and it.looked_at < self.depth)
        ]

    @property
    def has_ended(self) -> bool:
        return not self.unfinished

    @property
    def is_complete(self) -> bool:
        return self.has_ended and all(it.is_complete for it in self.by_queue.values())

    @property
    def looked_at(self) -> int:
        return sum(it.looked_at for it in self.by_queue.values())


def selection_in(context: Context, fields: Fields) -> failures.Selection:
    if context.hide_payloads and fields.get("error").strip():
        raise bad_request("Errors may quote the hidden payloads, so they cannot be searched.")
    filters: dict[str, Any] = {name: fields.get(name).strip() or None for name in FILTERS}
    return failures.Selection(**filters)


def show(context: Context) -> View:
    query = context.request.query
    named = (context.check_queue(query.get("queue")),) if query.get("queue") else context.queues
    filters = {name: text for name in FILTERS if (text := query.get(name).strip())}
    values: dict[str, Any] = {
        "queue": query.get("queue"),
        "filters": filters,
        "grouped": None,
        "rows": [],
    }
    values["names"] = [queue.name for queue in context.known_queues(context.queues)]
    owners = dead_letter_owners(context.known_queues(named))
    if not context.app.transport.browser:  # A look has a cost, so take none at an empty queue.
        sizes = _sizes(context, named).value(context.patience)
        owners = [queue for queue in owners if queue.name in sizes]
    values["cost"] = context.unasked_cost("dead") if owners else None
    values["shared"] = context.shared_dead_letter_queues(named)
    view = View("failures.html", values)
    if not values["cost"]:
        stream = _group(context, owners, filters)
        grouped = stream.shown
        rows = [(queue, group) for queue, it in grouped.by_queue.items() for group in it.groups]
        rows.sort(key=lambda row: -row[1].count)
        values |= {
            "grouped": grouped,
            "rows": rows[:MAX_ROWS],
            "groups": len(rows),
            "total": sum(group.count for _, group in rows),
            "size": None if grouped.is_complete else _size_if_known(context, named),
            "deeper": DEPTHS[1] if grouped.depth < int(DEPTHS[1]) else None,
        }
        view.refresh_ms = REFRESH_MS if stream.latest.has_ended else QUICK_REFRESH_MS
        view.is_working = not grouped.has_ended
        view.read = math.inf if grouped.has_ended else grouped.looked_at
    return view


def _sizes(context: Context, named: tuple[str, ...]) -> Read[dict[str, int | None]]:
    return context.cache.read(("dead", named), lambda: queues_with_dead_letters(context.app, named))


def _size_if_known(context: Context, named: tuple[str, ...]) -> int | None:
    sizes = _sizes(context, named).known_value()
    return sum(size or 0 for size in sizes.values()) if sizes else None


def _group(
    context: Context, queues: list[KnownQueue], filters: dict[str, str]
) -> streams.Stream[Grouped]:
    query = context.request.query
    depth = int(query.choice("depth", DEPTHS))
    selection = selection_in(context, query) if filters else None

    def step(earlier: Grouped | None) -> Grouped:
        earlier = earlier or Grouped(queues, {}, depth)
        by_queue, deadline = dict(earlier.by_queue), time.monotonic() + context.step_seconds
        for queue in earlier.unfinished:
            if (seconds := deadline - time.monotonic()) > 0:
                app, name = context.app_for(queue), queue.name
                by_queue[name] = failures.group(
                    app, name, selection, by_queue.get(name), seconds=seconds
                )
        return Grouped(earlier.queues, by_queue, depth)

    key = "groups", tuple(queue.name for queue in queues), depth, *filters.items()
    return streams.advance(context.cache, key, step).value(context.patience)
