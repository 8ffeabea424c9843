"""SQS cannot be read without receiving, so a scan hides what it keeps until it ends."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.messages import Delivery, Outgoing
from babelqueue.transports.admin import Destination, Scan
from babelqueue.transports.sqs import batches, mapping
from babelqueue.transports.sqs.leases import Leases, Receipt
from babelqueue.transports.sqs.mapping import Message
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import Service

log = logging.getLogger("babelqueue.sqs")

HIDDEN_SECONDS = 600
"""Also how long messages stay hidden after a crash."""
_EMPTY_POLLS = 10
"""This many empty polls in a row end a scan, even if SQS's stale count says that more is left."""
_EMPTY_POLLS_BEHIND_A_GROUP = 3
"""Fewer, because SQS counts the rest of a FIFO group whose first message the scan keeps."""


class SqsScan(Scan):
    """It remembers a receipt for each message that it keeps. SQS hides about 120,000 at most."""

    def __init__(self, service: Service, sender: Sender, queue: str, wait: float) -> None:
        self._service = service
        self._sender = sender
        self._queue = queue
        self._wait = wait
        self._leases = Leases(service, queue)
        self._began_ms = time.time() * 1000
        self._kept: dict[str, Receipt] = {}

    def __iter__(self) -> Iterator[list[Delivery]]:
        quiet_until, empty_polls = time.monotonic() + self._wait, 0
        while True:
            messages = self._receive(wait=1)  # Only a long poll asks all of SQS's servers.
            if batch := [found for message in messages if (found := self._hold(message))]:
                yield batch
                yield from self._backlog_after(batch)
                quiet_until, empty_polls = time.monotonic() + self._wait, 0
            elif len(messages) < batches.MAX_ENTRIES and time.monotonic() >= quiet_until:
                # A poll can come back empty from a queue that is not.
                if not (unseen := self._service.count_visible(self._queue)):
                    return
                empty_polls += 1
                if empty_polls >= self._most_empty_polls():
                    self._warn_of_the_unseen(unseen)
                    return

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        errors = self._leases.delete(dict(enumerate(each.receipt for each in deliveries)))
        for at, delivery in enumerate(deliveries):
            if at not in errors:
                self._kept.pop(delivery.receipt.message["MessageId"], None)
        if errors:
            raise errors[min(errors)]

    def forward(self, copies: Mapping[Delivery, Outgoing], transport: Destination) -> None:
        self._sender.forward(copies)

    def close(self) -> None:
        kept, self._kept = self._kept, {}
        self._leases.hide({at: (receipt, 0) for at, receipt in enumerate(kept.values())})

    def _receive(self, wait: int) -> list[Message]:
        return self._service.receive(self._queue, batches.MAX_ENTRIES, wait, HIDDEN_SECONDS)

    def _backlog_after(self, batch: list[Delivery]) -> Iterator[list[Delivery]]:
        """Ever more polls at once, for as long as they find plenty and all of it is removed."""
        polls = 1
        while self._is_worth_more_polls(batch, polls):
            size = sum(len(each.body) for each in batch)
            polls = min(2 * polls, batches.PARALLEL_REQUESTS, BATCH_BYTES * polls // (size or 1))
            if not (batch := self._poll_at_once(polls) if polls > 1 else []):
                return
            yield batch

    def _is_worth_more_polls(self, batch: list[Delivery], polls: int) -> bool:
        # Not for a listing, which may stop early: each message that it received has used a receive.
        is_removed = not any(each.receipt.message["MessageId"] in self._kept for each in batch)
        is_plenty = len(batch) > polls * batches.MAX_ENTRIES // 2
        return is_removed and is_plenty and not self._service.settings.fifo

    def _poll_at_once(self, polls: int) -> list[Delivery]:
        """Short polls, so that one which finds nothing holds up no other."""
        messages: list[Message] = []
        errors: list[Exception] = []

        def poll() -> None:
            try:
                messages.extend(self._receive(wait=0))
            except Exception as error:
                errors.append(error)

        batches.in_parallel(poll, polls)
        batch = [found for message in messages if (found := self._hold(message))]
        if errors:  # Only now, so that `close` gives back what the other polls received.
            raise errors[0]
        return batch

    def _hold(self, message: Message) -> Delivery | None:
        """None if this pass has seen it already, or began before it was sent."""
        now, is_seen = time.monotonic(), message["MessageId"] in self._kept
        names = {name: message[name] for name in ("MessageId", "ReceiptHandle")}
        receipt = self._kept[message["MessageId"]] = Receipt(names, now, now + HIDDEN_SECONDS)
        if is_seen or int(message["Attributes"]["SentTimestamp"]) > self._began_ms:
            return None
        return mapping.delivery_of(message, replace(receipt, message=message))

    def _most_empty_polls(self) -> int:
        is_blocking_a_group = self._service.settings.fifo and self._kept
        return _EMPTY_POLLS_BEHIND_A_GROUP if is_blocking_a_group else _EMPTY_POLLS

    def _warn_of_the_unseen(self, count: int) -> None:
        log.warning(
            "about %d messages on %r may not have been seen: SQS's count can be a minute old, and "
            "it shows nothing behind a kept message of a FIFO group, nor beyond 120,000 kept "
            "ones; move those away first, or try again",
            count,
            self._queue,
        )
