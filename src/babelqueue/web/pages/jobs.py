"""The pages that come from the state store alone: workers, schedules and batches."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from babelqueue.admin.jobs import list_batches
from babelqueue.admin.schedules import list_schedules
from babelqueue.admin.workers import list_workers
from babelqueue.state.base import StoreRefusedError
from babelqueue.web.context import Context, View

T = TypeVar("T")

PAGE_SIZE = 50


def show_workers(context: Context) -> View:
    if (workers := _read(context, "workers", lambda: list_workers(context.app))) is None:
        return _needs_store("Workers")
    text = context.request.query.get("q")
    shown = [
        worker
        for worker in workers
        if (queues := list(filter(context.shows, worker.queues)))
        and any(text.lower() in name.lower() for name in (worker.name, *queues))
    ]
    shown.sort(key=lambda worker: worker.is_alive)
    return View("workers.html", {"workers": shown, "limit": 2 * PAGE_SIZE, "q": text})


def show_schedules(context: Context) -> View:
    if (schedules := _read(context, "schedules", lambda: list_schedules(context.app))) is None:
        return _needs_store("Schedules")
    text = context.request.query.get("q")
    shown = [
        it
        for it in schedules
        if context.shows(it.queue)
        and any(text.lower() in name.lower() for name in (it.name, it.urn, it.queue))
    ]
    return View("schedules.html", {"schedules": shown, "limit": 2 * PAGE_SIZE, "q": text})


def show_batches(context: Context) -> View:
    after = context.request.query.get("after")
    page = _read(context, ("batches", after), lambda: list_batches(context.app, after, PAGE_SIZE))
    if page is None:
        return _needs_store("Batches")
    shown = list(filter(context.shows_batch, page[0]))
    return View("batches.html", {"batches": shown, "cursor": page[1], "after": after})


def _read(context: Context, key: Hashable, load: Callable[[], T]) -> T | None:
    """None if there is no store that this app may read."""
    try:
        return context.cache.read(key, load).value() if context.has_store else None
    except StoreRefusedError:
        return None


def _needs_store(title: str) -> View:
    return View("needs_store.html", {"title": title}, refresh_ms=None)
