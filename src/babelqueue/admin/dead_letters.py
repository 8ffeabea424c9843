"""Selects, lists, groups, redrives and deletes the dead letters of one queue."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

from babelqueue.admin.grouping import Group, Groups, group_key, id_of
from babelqueue.admin.progress import OnProgress, OnRemoved, ignore_progress
from babelqueue.admin.queues import exists, require_queue
from babelqueue.admin.reading import dead_letter_queue, fingerprint, scan_ready
from babelqueue.admin.views import is_hidden
from babelqueue.app import BabelQueue
from babelqueue.core.messages import Delivery, Duplicates, Outgoing
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, TransportError
from babelqueue.redrive import NOT_SELECTED, UNREADABLE, DeadLetter, describe, redrive_scan
from babelqueue.transports.admin import Destination, Scan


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
    group: str | None = None
    """The `key` of a group."""
    _began: float = field(default_factory=time.time)
    _found: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.ids = frozenset(self.ids)
        # An empty search box or an unset variable must not select every dead letter.
        if self.error is not None and not self.error.strip():
            raise ConfigurationError("the error to look for is blank; leave it out to match any")

    def is_everything(self) -> bool:
        filters = self.urn, self.reason, self.error, self.older_than, self.newer_than, self.group
        return not self.ids and all(each is None for each in filters)

    def matches(self, letter: DeadLetter) -> bool:
        if self.urn is not None and not (
            letter.urn == self.urn or fnmatchcase(letter.urn, self.urn)
        ):
            return False
        if self.reason not in (None, letter.reason) or not self._is_of_age(letter.failed_at):
            return False
        if self.group is not None and group_key(letter) != self.group:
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
        self.queue = dead_letter_queue(app, queue)
        self.none_match = f"{self.queue} has no matching dead letters"
        self._counted: bytes | None = None
        self._refs: Sequence[str] | None = None
        self._on_removed: OnRemoved | None = None
        self._is_hidden = partial(is_hidden, app, queue)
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
        groups = Groups()
        for letter in self.read(on_progress):
            groups.add(letter)
        return groups.largest_first()

    def count(self, on_progress: OnProgress = ignore_progress) -> int:
        """Also restricts `delete` and `redrive` to the very dead letters that it counted."""
        counted = []
        with closing(scan_ready(self._app, self.queue)) as deliveries:
            for delivery in deliveries:
                on_progress(1)
                if self.selection.is_everything() or self.selection.matches(describe(delivery)):
                    counted.append(fingerprint(delivery.body))
        self.selection.require_every_id(self.queue)
        self.restrict_to(b"".join(counted))
        return len(counted)

    def restrict_to(
        self,
        fingerprints: bytes,
        refs: Sequence[str] | None = None,
        on_removed: OnRemoved | None = None,
    ) -> None:
        """Act only on these. A browser's `refs` for them save reading the whole queue."""
        self._counted, self._refs, self._on_removed = fingerprints, refs, on_removed

    def delete(self, at_most: int | None = None, on_progress: OnProgress = ignore_progress) -> int:
        """`at_most` is the number that the operator agreed to. Returns how many were deleted."""
        selection, deleted = self.selection, 0
        takes_all = selection.is_everything() or self._counted is not None
        with self._scan() as scan:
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
        if at_most == 0:  # To `redrive_scan`, 0 means all.
            return outcome
        transport, where = self._app.transport, self.selection.matches
        items = redrive_scan(
            transport, self.queue, self._scan, to_queue, at_most or 0, dry_run, where, bypass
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

    def _scan(self) -> Scan:
        transport = self._app.transport
        if self._refs is not None and transport.browser:
            scan = transport.browser.scan_of(self.queue, self._refs)
        else:
            scan = transport.admin.scan(self.queue)
        if self._counted is None:
            return scan
        return _Counted(scan, self._counted, self._is_hidden, self._on_removed)


class _Counted(Scan):
    """Of another scan, only the messages that were counted, and each no more often than it was."""

    def __init__(
        self,
        scan: Scan,
        fingerprints: bytes,
        is_hidden: Callable[[bytes], bool],
        on_removed: OnRemoved | None,
    ) -> None:
        self._scan = scan
        self._is_hidden = is_hidden
        self._on_removed = on_removed
        self._wanted = Counter(memoryview(fingerprints).cast("Q"))

    def __iter__(self) -> Iterator[list[Delivery]]:
        if self._wanted:
            for batch in self._scan:
                if counted := list(filter(self._take, batch)):
                    yield counted
                if not self._wanted:
                    return

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        self._scan.remove(deliveries)
        if self._on_removed:
            self._on_removed([delivery.body for delivery in deliveries])

    def forward(
        self, copies: Mapping[Delivery, Outgoing], transport: Destination
    ) -> Duplicates | None:
        return self._scan.forward(copies, transport)

    def close(self) -> None:
        self._scan.close()

    def _take(self, delivery: Delivery) -> bool:
        key = int.from_bytes(fingerprint(delivery.body), sys.byteorder)
        left = self._wanted.pop(key, 0)
        if left > 1:
            self._wanted[key] = left - 1
        return left > 0 and not self._is_hidden(delivery.body)
