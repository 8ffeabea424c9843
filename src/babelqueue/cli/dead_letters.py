"""Choosing, describing and deleting the dead letters of one queue."""

import hashlib
import math
import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from babelqueue import BabelQueue
from babelqueue.cli import output
from babelqueue.cli.commands.peek import ready_messages
from babelqueue.cli.connection import connect, exists, need_queue
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError
from babelqueue.redrive import DeadLetter, describe

_MOST_GROUPS = 1_000
_NUMBER_OR_ID = re.compile(r"\b[0-9a-fA-F-]*[0-9][0-9a-fA-F-]*\b")
_FIELDS = (
    *("urn", "trace_id", "original_queue", "reason", "attempts", "failed_at"),
    *("exception", "error", "traceback"),
)


def id_of(letter: DeadLetter) -> str:
    """Poison may have no id, so its bytes stand in."""
    return letter.id or f"body-{hashlib.sha256(letter.body).hexdigest()[:16]}"


def fields_of(letter: DeadLetter) -> dict[str, Any]:
    return {"id": id_of(letter)} | {name: getattr(letter, name) for name in _FIELDS}


def cause_of(letter: DeadLetter) -> str:
    """In one short line."""
    cause = ": ".join(dict.fromkeys(filter(None, (letter.exception, letter.error))))
    return output.clipped(" ".join(cause.split()), 160)


@dataclass(kw_only=True)
class Selection:
    """A dead letter must pass every test that is set."""

    ids: frozenset[str]
    urn: str | None
    reason: str | None
    error: str | None
    older_than: float | None
    newer_than: float | None
    failed_by: float = math.inf
    _began: float = field(default_factory=time.time)
    _found: set[str] = field(default_factory=set)

    def is_everything(self) -> bool:
        tests = self.urn, self.reason, self.error, self.older_than, self.newer_than
        return not self.ids and all(test is None for test in tests)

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

    def need_every_id(self, queue: str) -> None:
        if missing := sorted(self.ids - self._found):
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


class DeadLetters:
    def __init__(self, app: BabelQueue, selection: Selection) -> None:
        self.app = app
        self.selection = selection
        self.queue = app.dead_letter_queue_of(app.queue)
        self.none_match = f"{self.queue} has no matching dead letters"
        if self.queue == app.queue:
            raise ConfigurationError(
                f"{app.queue!r} cannot be its own dead-letter queue; check --dead-letter-queue"
            )
        if exists(app, self.queue) is False:
            need_queue(app, app.queue)

    def size(self) -> int | None:
        return self.app.transport.admin.count(self.queue).ready

    def read(self, *, quietly: bool = False) -> Generator[DeadLetter, None, None]:
        """Those selected. Close it if you stop early."""
        with (
            output.progress("Reading", hidden=quietly) as advance,
            closing(ready_messages(self.app, self.queue)) as deliveries,
        ):
            for letter in map(describe, deliveries):
                advance(1)
                if self.selection.matches(letter):
                    yield letter

    def count(self) -> int:
        """From here on, one that failed later than all of these is not selected."""
        count = latest = 0
        for letter in self.read():
            count, latest = count + 1, max(latest, letter.failed_at or 0)
        self.selection.failed_by = latest
        return count

    def delete(self, most: int | None) -> int:
        """`most` is what the operator agreed to, however many have arrived since."""
        deleted, takes_all = 0, most is None and self.selection.is_everything()
        with (
            output.progress("Deleting", most) as advance,
            self.app.transport.admin.scan(self.queue) as scan,
        ):
            for batch in scan:
                doomed = [it for it in batch if takes_all or self.selection.matches(describe(it))]
                if doomed := doomed[: None if most is None else most - deleted]:
                    scan.remove(doomed)
                deleted += len(doomed)
                advance(len(doomed))
                if deleted == most:
                    break
        return deleted


@contextmanager
def opened(
    url: str, queue: str, dead_letter_queue: str | None, ids: Iterable[str] = (), **tests: Any
) -> Iterator[DeadLetters]:
    with connect(url, queue=queue, dead_letter_queue=dead_letter_queue) as app:
        yield DeadLetters(app, Selection(ids=frozenset(ids), **tests))


def grouped(letters: Iterable[DeadLetter]) -> list[dict[str, Any]]:
    """By URN, reason and error, the largest first. Errors that differ only in ids are one."""
    groups: dict[tuple[str, str, str], dict[str, Any]] = {}
    for letter in letters:
        cause = cause_of(letter)
        key = letter.urn, letter.reason, _NUMBER_OR_ID.sub("#", cause)
        first = {"urn": letter.urn, "reason": letter.reason, "error": cause}
        if key not in groups and len(groups) >= _MOST_GROUPS:
            key, first = ("*", "*", "*"), {"urn": "*", "reason": "*", "error": "all the others"}
        group = groups.setdefault(
            key, {"count": 0, **first, "example_id": id_of(letter), "last_failed_at": None}
        )
        group["count"] += 1
        if group["error"] != first["error"]:
            group["error"] = key[2]
        times = [it for it in (group["last_failed_at"], letter.failed_at) if it is not None]
        group["last_failed_at"] = max(times, default=None)
    return sorted(groups.values(), key=lambda group: -group["count"])
