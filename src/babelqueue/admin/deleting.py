"""Deletes waiting messages, and tells their batches, which would otherwise never finish."""

from collections.abc import Iterable
from itertools import chain, islice

from babelqueue.app import BabelQueue
from babelqueue.core.batching import batches
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.recovery import count_deleted, members_among
from babelqueue.state.base import StoreRefusedError
from babelqueue.transports.browser import PAGE_SIZE


def before_deleting(app: BabelQueue, bodies: Iterable[bytes]) -> None:
    if (members := members_among(bodies)) and app.features.optional_state():
        count_deleted(app.features.require("a batch").store, members)


def delete_waiting(app: BabelQueue, queue: str, waiting: int) -> int:
    """As the broker's purge, of a queue that holds about `waiting`. Returns how many."""
    if not _has_unfinished_batch(app, queue):
        return app.transport.admin.purge(queue)
    with app.transport.admin.scan(queue) as scan:
        deleted = scan.remove_all(lambda batch: before_deleting(app, [it.body for it in batch]))
    if browser := app.transport.browser:
        # A scan leaves out delayed messages. The count ends this even if producers carry on.
        rest = chain(browser.messages(queue, "delayed"), browser.messages(queue, "ready"))
        rest_of_count = islice(rest, max(waiting - deleted, 0))
        for messages in batches(rest_of_count, lambda message: len(message.body), PAGE_SIZE):
            before_deleting(app, [message.body for message in messages])
            deleted += sum(browser.delete(queue, message.ref) for message in messages)
    return deleted


def _has_unfinished_batch(app: BabelQueue, queue: str) -> bool:
    if not app.features.optional_state():
        return False
    store = app.features.require("a batch").store
    cursor: str | None = ""
    try:
        while cursor is not None:
            found, cursor = records.page(store, cursor, PAGE_SIZE)
            if any(it.state in ("open", "running") and queue in it.queues for it in found):
                return True
    except StoreRefusedError:
        pass  # A Redis user may be restricted to its queues.
    return False
