"""Counts the deaths that a suspect really causes, in a tag of its queue.

A death is written down before the suspect runs, and struck out if the worker lives to settle it.
A message cannot be changed, and a copy with a count would lose its place in a FIFO group.
"""

import logging
import random
import re
import time

from msgspec import Struct

from babelqueue.core.messages import Delivery
from babelqueue.exceptions import TransportError
from babelqueue.transports.sqs.service import RefusedError, Service
from babelqueue.transports.sqs.suspects import PRESUMED_DEATHS

log = logging.getLogger("babelqueue.sqs")

PROVED_DEATHS = 2
"""With the presumed ones, as many as make the worker dead-letter a message."""
TAGS = [f"babelqueue-trial-{number}" for number in range(10)]
_ABANDONED_AFTER = 3600
"""Seconds past a lease. Something else, such as a purge, may remove a message and leave its tag."""
_PAUSE_AFTER_ERROR = 60
"""A whole AWS account shares a few tagging requests a second."""
_RECORD = re.compile(r"(?P<message_id>\S+) (?P<deaths>[0-9]) (?P<written_at>[0-9]{1,12})")


class Trial(Struct):
    tag: str
    message_id: str
    deaths: int
    """Before this run."""


class Trials:
    """Those of one consumer."""

    def __init__(self, service: Service, queue: str) -> None:
        self._service = service
        self._queue = queue
        self._open: dict[Delivery, Trial] = {}
        self._failed_at: float | None = None

    def begin(self, suspect: Delivery) -> None:
        """Set its `lapses`. Where the tags cannot be used, it still runs alone."""
        if self._failed_at and time.monotonic() < self._failed_at + _PAUSE_AFTER_ERROR:
            return
        self._open = {each: trial for each, trial in self._open.items() if each.receipt.is_held()}
        try:
            if trial := self._find(suspect.receipt.message["MessageId"]):
                suspect.lapses = PRESUMED_DEATHS + trial.deaths
                self._open[suspect] = trial
                self._write(trial, min(trial.deaths + 1, PROVED_DEATHS))
        except TransportError as error:
            if isinstance(error, RefusedError):
                self._open.pop(suspect, None)  # After any other error, the tag may be there.
            if not self._failed_at:
                log.warning(
                    "deaths are counted in tags, so until those work, only a redrive policy can "
                    "end a message on %r that kills its workers: %s",
                    self._queue,
                    error,
                )
            self._failed_at = time.monotonic()

    def adjourn(self, delivery: Delivery) -> None:
        """This run was no death, but earlier ones still count. Raises `TransportError`."""
        if trial := self._open.get(delivery):
            self._write(trial, trial.deaths)
            del self._open[delivery]

    def end(self, delivery: Delivery) -> None:
        """Forget all its deaths. Raises `TransportError`."""
        if trial := self._open.get(delivery):
            self._write(trial, 0)
            del self._open[delivery]

    def _find(self, message_id: str) -> Trial | None:
        """Its trial so far, or a new one. None while other trials have all the tags."""
        tags = self._service.call("list_queue_tags", self._queue).get("Tags", {})
        records = {tag: found for tag in TAGS if (found := _RECORD.fullmatch(tags.get(tag, "")))}
        for tag, record in records.items():
            if record["message_id"] == message_id:
                return Trial(tag, message_id, int(record["deaths"]))
        long_ago = time.time() - self._service.settings.visibility_timeout - _ABANDONED_AFTER
        if abandoned := [tag for tag in records if int(records[tag]["written_at"]) < long_ago]:
            self._service.call("untag_queue", self._queue, TagKeys=abandoned)
        free = [tag for tag in TAGS if tag not in records or tag in abandoned]
        # At random, so that two workers seldom choose the same. If they do, a death goes uncounted.
        return Trial(random.choice(free), message_id, 0) if free else None

    def _write(self, trial: Trial, deaths: int) -> None:
        if deaths:
            record = f"{trial.message_id} {deaths} {int(time.time())}"
            self._service.call("tag_queue", self._queue, Tags={trial.tag: record})
        else:
            self._service.call("untag_queue", self._queue, TagKeys=[trial.tag])
