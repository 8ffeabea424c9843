"""A work queue's dead letters in bounded steps: grouped by error, and counted before an action.

Call `group` or `count` again with its last result until that `is_complete`. The results are msgspec
structs, so they can be stored between requests. Without a browser a step cannot resume, so it
starts again and reads twice as many as the last.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from msgspec import Struct

from babelqueue.admin.dead_letters import DeadLetters, Redriven, Selection
from babelqueue.admin.grouping import Group, Groups
from babelqueue.admin.progress import OnProgress, OnRemoved, ignore_progress
from babelqueue.admin.reading import (
    STEP_SECONDS,
    dead_letter_queue,
    fingerprint,
    join_ref,
    parse_scan_ref,
    read,
    split_ref,
)
from babelqueue.admin.views import is_hidden, redacted_letter
from babelqueue.app import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.browser import PAGE_SIZE, Message, bad_ref

__all__ = [
    "Count",
    "Group",
    "Grouping",
    "Redriven",
    "Selection",
    "count",
    "count_chosen",
    "count_up_to",
    "delete",
    "group",
    "redrive",
]


class _Progress(Struct, frozen=True, kw_only=True):
    looked_at: int = 0
    """How many dead letters all the steps so far have read."""
    cursor: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.cursor is None


class Grouping(_Progress, frozen=True, kw_only=True):
    groups: list[Group]
    """The largest first. There are at most `MAX_GROUPS`, and one more for all the others."""


class Count(_Progress, frozen=True, kw_only=True):
    """Exactly which dead letters an action may touch. An incomplete count can be acted on too."""

    queue: str
    """The work queue."""
    fingerprints: bytes
    """Eight bytes for each dead letter, so keep a large count on the server."""
    refs: list[str] | None = None

    @property
    def total(self) -> int:
        return len(self.fingerprints) // 8


def group(
    app: BabelQueue,
    queue: str,
    selection: Selection | None = None,
    previous: Grouping | None = None,
    *,
    seconds: float = STEP_SECONDS,
) -> Grouping:
    """One step of grouping by URN, reason and error. `Selection(group=it.key)` selects a group."""
    if previous and previous.is_complete:
        return previous
    groups = Groups(previous.groups if previous and app.transport.browser else ())

    def add(message: Message) -> None:
        letter = redacted_letter(app, message)
        if selection is None or selection.matches(letter):
            groups.add(letter, join_ref(True, message.ref))

    looked_at, cursor = _step(app, queue, previous, seconds, add)
    return Grouping(groups=groups.largest_first(), looked_at=looked_at, cursor=cursor)


def count(
    app: BabelQueue,
    queue: str,
    selection: Selection | None = None,
    previous: Count | None = None,
    *,
    seconds: float = STEP_SECONDS,
) -> Count:
    """One step of counting the dead letters that match, or all of them."""
    if previous and previous.is_complete:
        return previous
    found = bytearray(previous.fingerprints if previous and app.transport.browser else b"")
    matches = None if selection is None or selection.is_everything() else selection.matches

    def add(message: Message) -> None:
        if matches is None or matches(redacted_letter(app, message)):
            found.extend(fingerprint(message.body))

    looked_at, cursor = _step(app, queue, previous, seconds, add)
    return Count(queue=queue, fingerprints=bytes(found), looked_at=looked_at, cursor=cursor)


def count_up_to(
    app: BabelQueue, queue: str, selection: Selection, enough: int, on_progress: OnProgress
) -> Count:
    """Steps of `count`, until it is complete or has found at least `enough`."""
    counted, looked_at = None, 0
    while not (counted and (counted.is_complete or counted.total >= enough)):
        counted = count(app, queue, selection, counted, seconds=0.5)
        on_progress(counted.looked_at - looked_at)
        looked_at = counted.looked_at
    return counted


def count_chosen(app: BabelQueue, queue: str, refs: Sequence[str]) -> Count:
    """A complete count of dead letters from a listing. A browser leaves out any that have gone."""
    if len(refs) > PAGE_SIZE:
        raise ConfigurationError(f"choose at most {PAGE_SIZE:,} dead letters, or use a filter")
    own_refs = []
    for ref in dict.fromkeys(refs):
        is_dead, own_ref = split_ref(ref)
        if not is_dead:
            raise ConfigurationError("one of the chosen messages is not a dead letter")
        own_refs.append(own_ref)
    if browser := app.transport.browser:
        with browser.scan_of(dead_letter_queue(app, queue), own_refs) as scan:
            bodies = (each.body for batch in scan for each in batch)
            found = b"".join(fingerprint(it) for it in bodies if not is_hidden(app, queue, it))
        return Count(queue=queue, fingerprints=found, refs=own_refs, looked_at=len(own_refs))
    return Count(queue=queue, fingerprints=b"".join(map(_fingerprint_in, own_refs)))


def redrive(
    app: BabelQueue,
    counted: Count,
    *,
    to_queue: str | None = None,
    bypass: bool = False,
    on_progress: OnProgress = ignore_progress,
    on_removed: OnRemoved | None = None,
) -> Redriven:
    """Send back those of the counted that are still there. It can be long, and reports progress."""
    letters = _only(app, counted, on_removed)
    return letters.redrive(to_queue=to_queue, bypass=bypass, on_progress=on_progress)


def delete(
    app: BabelQueue,
    counted: Count,
    *,
    on_progress: OnProgress = ignore_progress,
    on_removed: OnRemoved | None = None,
) -> int:
    """Delete those of the counted that are still there, and return how many that was."""
    return _only(app, counted, on_removed).delete(on_progress=on_progress)


def _only(app: BabelQueue, counted: Count, on_removed: OnRemoved | None) -> DeadLetters:
    letters = DeadLetters(app, counted.queue)
    letters.restrict_to(counted.fingerprints, counted.refs, on_removed)
    return letters


def _step(
    app: BabelQueue,
    queue: str,
    previous: _Progress | None,
    seconds: float,
    visit: Callable[[Message], None],
) -> tuple[int, str | None]:
    """How many have been read in all, and the cursor if there may be more."""
    looked_at, cursor = (previous.looked_at, previous.cursor) if previous else (0, None)
    deadline, at_least = 0.0, 0
    if not app.transport.browser:
        looked_at, cursor, at_least = 0, None, max(2 * looked_at, PAGE_SIZE)
    with closing(read(app, queue, "dead", cursor)) as source:
        for message, cursor in source:
            # From the first answer, or a slow broker would leave time for one message a step.
            deadline = deadline or time.monotonic() + seconds
            if message:
                looked_at += 1
                visit(message)
            if looked_at >= at_least and time.monotonic() > deadline:
                return looked_at, cursor
    return looked_at, None


def _fingerprint_in(ref: str) -> bytes:
    written = parse_scan_ref(ref)[1]
    if len(written) != 16 or written.strip("0123456789abcdef"):
        raise bad_ref(ref)
    return bytes.fromhex(written)
