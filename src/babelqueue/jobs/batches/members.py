"""Sends a batch's members, a part at a time."""

import threading
from typing import Any, Unpack

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Outgoing
from babelqueue.envelope.extensions import with_extensions
from babelqueue.envelope.ids import new_id
from babelqueue.exceptions import BabelQueueError, ConfigurationError
from babelqueue.jobs.batches.records import PART_SIZE
from babelqueue.jobs.job import Target, urn_of
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Publication, Publisher

_REFUSED = ("connection", "debounce_key", "dedupe_key", "id", "ttl")
"""With these a member might never reach a worker, and its batch would never end."""


class MemberSender:
    """Thread-safe."""

    def __init__(self, batch: str, publisher: Publisher) -> None:
        self.sent: dict[str, int] = {}
        """The size of each part that the broker has confirmed."""
        self.queues: frozenset[str] = frozenset()
        self._batch = batch
        self._publisher = publisher
        self._lock = threading.Lock()
        self._part, self._size = new_id(), 0
        self._unsent: list[Outgoing] = []
        self._closed_because = ""

    def add(self, target: Target, data: Any, **options: Unpack[PublishOptions]) -> tuple[str, bool]:
        """The member's id, and whether it is time to `flush`."""
        urn, publisher = urn_of(target), self._publisher
        for name in _REFUSED if options else ():
            if options.get(name) is not None:
                raise ConfigurationError(f"a member of a batch cannot have {name}")
        with self._lock:
            if self._closed_because:
                raise BabelQueueError(
                    f"batch {self._batch!r} takes no more: {self._closed_because}"
                )
            if len(self._unsent) == PART_SIZE:
                self._send()  # Another thread was about to.
            place = self._batch, self._part, len(self._unsent)
            options["meta"] = with_extensions(options.get("meta"), batch=place)
            message, *copies = Publication(publisher, urn, options).messages(data)
            if copies:
                raise ConfigurationError("a member of a batch cannot go to several subscribers")
            self._unsent.append(message)
            self._size += len(message.body)
            return message.summary.id, len(self._unsent) == PART_SIZE or self._size >= BATCH_BYTES

    def flush(self) -> None:
        with self._lock:
            self._send()

    def close(self, *, send: bool) -> None:
        """Raises if a part was lost, even if the caller has caught that error before."""
        with self._lock:
            failure, self._closed_because = self._closed_because, "its block or handler has ended"
            if send and failure:
                raise BabelQueueError(f"batch {self._batch!r} is incomplete: {failure}")
            if send:
                self._send()

    def _send(self) -> None:
        part, messages = self._part, self._unsent
        self._part, self._size, self._unsent = new_id(), 0, []
        if messages:
            try:
                self._publisher.send(messages)
            except BaseException:
                self._closed_because = "some of its members could not be published"
                raise
            self.queues |= {message.queue for message in messages}
            self.sent[part] = len(messages)
