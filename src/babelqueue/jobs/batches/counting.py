"""The worker's side of batches. A member is counted before its message is acknowledged."""

import logging
from collections.abc import Sequence

from babelqueue.envelope.text import bounded
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.finishing import finish
from babelqueue.jobs.batches.records import HEADS, PARTS, Change, Head, head_key, part_key
from babelqueue.jobs.runs import ENDED, Run
from babelqueue.jobs.store import JobStore
from babelqueue.publishing.publisher import Publisher

log = logging.getLogger("babelqueue.jobs")


def skip_ended_members(store: JobStore, runs: Sequence[Run]) -> None:
    """Marks the members that have ended before, or whose batch has been cancelled."""
    members = [(run, run.member) for run in runs if run.member and not run.skip]
    heads = _heads(store, {member.batch for _, member in members})
    names = list({(member.batch, member.part) for _, member in members})
    found = store.state.get([part_key(*name) for name in names])
    parts = dict(zip(names, map(PARTS.decode, found), strict=True))
    for run, member in members:
        part = parts[member.batch, member.part]
        # A tracked job is skipped only by its own record, which might otherwise never end.
        if part and not run.is_tracked and part.has_outcome(member.index, "succeeded"):
            run.skip = "succeeded", "it has succeeded already"
        elif _is_cancelled(heads[member.batch]):
            run.skip = "cancelled", "its batch was cancelled"
        elif part and part.has_outcome(member.index, "cancelled"):
            run.skip = "cancelled", "its batch has counted it as cancelled"


def cancel_running_members(store: JobStore, runs: Sequence[Run]) -> None:
    heads = _heads(store, {run.member.batch for run in runs if run.member})
    for run in runs:
        if run.member and _is_cancelled(heads[run.member.batch]):
            run.cancel()


def count_ended(store: JobStore, publisher: Publisher, runs: Sequence[Run]) -> list[Run]:
    """Returns the runs whose messages must be kept, because `then` could not be published."""
    changes: dict[str, Change] = {}
    for run in runs:
        if (member := run.member) and run.state in ENDED:
            assert run.state
            added = run.new_members if run.state == "succeeded" else None
            if not (change := changes.get(member.batch)):
                change = changes[member.batch] = Change(member.batch)
            change.ends.append((member, run.state, added.sent if added else {}))
            if added:
                change.queues |= added.queues
    records.apply(store, list(changes.values()))
    unfinished = set()
    for batch, change in changes.items():
        if change.head is None:
            log.warning(
                "batch %r has expired or is in another store, so it cannot finish",
                bounded(batch, 100),
            )
        elif change.head.state == "finishing":  # Perhaps since before a crash.
            try:
                finish(store, publisher, change)
            except Exception as error:
                log.error("the end of batch %r could not be published yet: %s", batch, error)
                unfinished.add(batch)
    return [run for run in runs if run.member and run.member.batch in unfinished]


def _heads(store: JobStore, batches: set[str]) -> dict[str, Head | None]:
    found = store.state.get([head_key(batch) for batch in batches])
    return dict(zip(batches, map(HEADS.decode, found), strict=True))


def _is_cancelled(head: Head | None) -> bool:
    return head is not None and (head.is_cancelled or head.state == "abandoned")
