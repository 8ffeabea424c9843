"""Selects, lists, groups, redrives and deletes the dead letters of one queue."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from babelqueue.admin.messages import scan_ready
from babelqueue.admin.progress import OnProgress, ignore_progress
from babelqueue.admin.queues import exists, require_queue
from babelqueue.admin.text import clipped
from babelqueue.app import BabelQueue
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, TransportError
from babelqueue.redrive import NOT_SELECTED, UNREADABLE, DeadLetter, describe, iter_redrive

_MAX_GROUPS = 1_000
_NUMBER_OR_ID = re.compile(r"\b[0-9a-fA-F-]*[0-9][0-9a-fA-F-]*\b")


class OwnDeadLetterQueueError(ConfigurationError):
    """The work queue was named as its own dead-letter queue, so its jobs would pass for dead."""


def id_of(letter: DeadLetter) -> str:
    """Poison may have no id, so it gets a digest of its body instead."""
    return letter.id or f"body-{hashlib.sha256(letter.body).hexdigest()[:16]}"


def cause_of(letter: DeadLetter) -> str:
    """The exception and its message, in one short line."""
    cause = ": ".join(dict.fromkeys(filter(None, (letter.exception, letter.error))))
    return clipped(" ".join(cause.split()), 160)


@dataclass(kw_only=True)
class Selection:
    """Filters, all of which a dead letter must pass. Use a new one for each operation."""

    ids: Collection[str] = ()
    urn: str | None = None
    """In it, * matches anything."""
    reason: str | None = None
    error: str | None = None
    """Text that the exception or its message must hold, in any case."""
    older_than: float | None = None
    newer_than: float | None = None
    failed_by: float = math.inf
    """The latest time of failure, in Unix milliseconds."""
    _began: float = field(default_factory=time.time)
    _found: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.ids = frozenset(self.ids)
        # An empty search box or an unset variable must not select every dead letter.
        if self.error is not None and not self.error.strip():
            raise ConfigurationError("the error to look for is blank; leave it out to match any")

    def is_everything(self) -> bool:
        filters = self.urn, self.reason, self.error, self.older_than, self.newer_than
        return not self.ids and all(each is None for each in filters)

    def matches(self, letter: DeadLetter) -> bool:
        if self.urn is not None and not (
            letter.urn == self.urn or fnmatchcase(letter.urn, self.urn)
        ):
            return False
        if self.reason not in (None, letter.reason) or not self._is_of_age(letter.failed_at):
            return False
        if (letter.failed_at or 0) > self.failed_by:
            return False
        if self.error and self.error.lower() not in f"{letter.exception}: {letter.error}".lower():
            return False
        if self.ids:
            if (letter_id := id_of(letter)) not in self.ids:
                return False
            self._found.add(letter_id)
        return True

    def require_every_id(self, queue: str) -> None:
        """Raises unless each of `ids` has matched a dead letter by now."""
        if missing := sorted(set(self.ids) - self._found):
            raise MessageNotFoundError(
                f"{queue!r} has no matching dead letter with the id {', '.join(missing)}; "
                "'babelqueue dead list' shows them"
            )

    def _is_of_age(self, failed_at: int | None) -> bool:
        if self.older_than is None and self.newer_than is None:
            return True
        now = self._began * 1000
        return (
            failed_at is not None
            and (self.older_than is None or failed_at <= now - self.older_than * 1000)
            and (self.newer_than is None or failed_at >= now - self.newer_than * 1000)
        )


@dataclass
class Group:
    """Dead letters with the same URN, reason and error."""

    count: int
    urn: str
    reason: str
    error: str
    example_id: str
    last_failed_at: int | None = None


@dataclass
class Redriven:
    moved: Counter[str] = field(default_factory=Counter)
    """By the queue that they went to, or would in a dry run."""
    left: Counter[str] = field(default_factory=Counter)
    """Those that were selected but stayed, by the reason."""

    @property
    def refused(self) -> int:
        """How many stayed, not counting poison, which always does."""
        return self.left.total() - self.left[UNREADABLE]


class DeadLetters:
    """The selected dead letters of a work queue. Its own `queue` is their dead-letter queue."""

    def __init__(self, app: BabelQueue, queue: str, selection: Selection | None = None) -> None:
        self._app = app
        self.selection = selection or Selection()
        self.queue = app.dead_letter_queue_of(queue)
        self.none_match = f"{self.queue} has no matching dead letters"
        if self.queue == queue:
            raise OwnDeadLetterQueueError(f"{queue!r} cannot be its own dead-letter queue")
        if exists(app, self.queue) is False:
            require_queue(app, queue)

    def queue_size(self) -> int | None:
        """How many dead letters there are, selected or not."""
        return self._app.transport.admin.count(self.queue).ready

    def read(self, on_progress: OnProgress = ignore_progress) -> Generator[DeadLetter, None, None]:
        """The oldest first. Close the generator if you stop early."""
        with closing(scan_ready(self._app, self.queue)) as deliveries:
            for letter in map(describe, deliveries):
                on_progress(1)
                if self.selection.matches(letter):
                    yield letter

    def first(self, on_progress: OnProgress = ignore_progress) -> DeadLetter:
        with closing(self.read(on_progress)) as selected:
            for letter in selected:
                return letter
        self.selection.require_every_id(self.queue)
        raise MessageNotFoundError(self.none_match)

    def summary(self, on_progress: OnProgress = ignore_progress) -> list[Group]:
        """The largest group first. Errors that differ only in numbers or ids are one group."""
        return _grouped(self.read(on_progress))

    def count(self, on_progress: OnProgress = ignore_progress) -> int:
        """Also excludes later failures from the selection, so that `delete` takes only these."""
        count = latest = 0
        for letter in self.read(on_progress):
            count, latest = count + 1, max(latest, letter.failed_at or 0)
        self.selection.failed_by = latest
        self.selection.require_every_id(self.queue)
        return count

    def delete(self, at_most: int | None = None, on_progress: OnProgress = ignore_progress) -> int:
        """`at_most` is the number that the operator agreed to. Returns how many were deleted."""
        selection, deleted = self.selection, 0
        takes_all = selection.is_everything() and selection.failed_by == math.inf
        with self._app.transport.admin.scan(self.queue) as scan:
            for batch in scan:
                chosen = [it for it in batch if takes_all or selection.matches(describe(it))]
                if chosen := chosen[: None if at_most is None else at_most - deleted]:
                    scan.remove(chosen)
                deleted += len(chosen)
                on_progress(len(chosen))
                if deleted == at_most:
                    break
        return deleted

    def redrive(
        self,
        *,
        to_queue: str | None = None,
        at_most: int | None = None,
        bypass: bool = False,
        dry_run: bool = False,
        on_progress: OnProgress = ignore_progress,
    ) -> Redriven:
        """Send them to `to_queue`, or to where each failed, with no attempts used."""
        outcome = Redriven()
        if at_most == 0:  # To `iter_redrive`, 0 means all.
            return outcome
        items = iter_redrive(
            self._app.transport,
            self.queue,
            to_queue=to_queue,
            max=at_most or 0,
            dry_run=dry_run,
            where=self.selection.matches,
            bypass=bypass,
        )
        with closing(items):
            try:
                for item in items:
                    on_progress(1)
                    if item.redriven or (dry_run and item.to):
                        outcome.moved[item.to] += 1
                    elif item.why_skipped != NOT_SELECTED:
                        outcome.left[item.why_skipped.partition(":")[0]] += 1
            except TransportError as error:
                count = outcome.moved.total()
                raise TransportError(f"{error}; {count:,} redriven before that") from None
        return outcome


def _grouped(letters: Iterable[DeadLetter]) -> list[Group]:
    groups: dict[tuple[str, str, str], Group] = {}
    for letter in letters:
        error = cause_of(letter)
        key = letter.urn, letter.reason, _NUMBER_OR_ID.sub("#", error)
        if key not in groups and len(groups) >= _MAX_GROUPS:
            key, error = ("*", "*", "*"), "all the others"
        group = groups.setdefault(key, Group(0, key[0], key[1], error, id_of(letter)))
        group.count += 1
        if group.error != error:
            group.error = key[2]
        times = [it for it in (group.last_failed_at, letter.failed_at) if it is not None]
        group.last_failed_at = max(times, default=None)
    return sorted(groups.values(), key=lambda group: -group.count)
