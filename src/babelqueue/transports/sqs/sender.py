"""Writes new messages, dead letters and redriven messages."""

import hashlib
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence

from babelqueue.core.messages import Delivery, Outgoing, Settlement
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import PublishError, TransportError
from babelqueue.transports.sqs import batches, mapping
from babelqueue.transports.sqs.batches import Errors
from babelqueue.transports.sqs.mapping import Entry, Message
from babelqueue.transports.sqs.service import RefusedError, Service
from babelqueue.transports.sqs.settings import FIFO_ID

_REMEMBERED_ORIGINS = 10_000


class Sender:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._origins: OrderedDict[str, str] = OrderedDict()
        """The id at SQS of each envelope that was received lately."""

    def send(self, messages: Sequence[Outgoing]) -> None:
        entries = {at: mapping.entry_of(message) for at, message in enumerate(messages)}
        if self._settings.fifo:
            for at, message in enumerate(messages):
                entries[at] |= self._fifo_ids(message, self._deduplication_id(message))
        self._write_all(messages, entries, {})

    def forward(self, copies: Mapping[Delivery, Outgoing]) -> None:
        """Under the envelope's id, a FIFO queue would swallow a copy as a repeat of itself."""
        entries: dict[int, Entry] = {}
        refused: Errors = {}
        for at, (delivery, copy) in enumerate(copies.items()):
            original = delivery.receipt.message
            entry = mapping.forwarded_entry(copy, original)
            if len(entry.get("MessageAttributes", ())) > mapping.MAX_ATTRIBUTES:
                refused[at] = TransportError(
                    f"the message {copy.summary.id!r} uses all ten of SQS's attributes, so it has "
                    "no room for the header that marks a replay; leave bypass out"
                )
            elif self._settings.fifo:
                entries[at] = entry | self._fifo_ids(copy, original["MessageId"])
            else:
                entries[at] = entry
        self._write_all(list(copies.values()), entries, refused)

    def dead_letter(self, settlements: Mapping[int, Settlement]) -> Errors:
        """A queue may have its own size limit, so a refused form gives way to the next."""
        copies = {at: each.copy for at, each in settlements.items() if each.copy}
        originals = {at: _original(settlements[at].delivery) for at in copies}
        forms = {
            at: mapping.dead_letter_entries(copy, originals[at], settlements[at].error)
            for at, copy in copies.items()
        }
        errors: Errors = {}
        pending = list(forms)
        while entries := {at: entry for at in pending if (entry := next(forms[at], None))}:
            for at in entries:
                errors.pop(at, None)
                if self._settings.fifo:
                    entries[at] |= self._fifo_ids(copies[at], originals[at]["MessageId"])
            refused = self._write(copies, entries, in_order=False)
            errors |= refused
            pending = [at for at, error in refused.items() if _is_about_the_message(error)]
        return errors

    def note_origins(self, deliveries: Sequence[Delivery]) -> None:
        """If one of these is published again, SQS must not swallow it as a repeat of itself."""
        for delivery in deliveries:
            message = delivery.receipt.message
            if envelope_id := mapping.stated_id(message) or summarize(delivery.body).id:
                self._origins[_fitted(envelope_id)] = message["MessageId"]
        while len(self._origins) > _REMEMBERED_ORIGINS:
            self._origins.popitem(last=False)

    def _deduplication_id(self, message: Outgoing) -> str | None:
        envelope_id = _fitted(message.summary.id or uuid.uuid4().hex)
        return self._origins.get(envelope_id, None if self._settings.content_dedup else envelope_id)

    def _fifo_ids(self, message: Outgoing, deduplication_id: str | None) -> Entry:
        group = message.key.decode() if message.key else self._settings.group_id or message.queue
        ids = {"MessageGroupId": group, "MessageDeduplicationId": deduplication_id}
        return {name: value for name, value in ids.items() if value}

    def _write_all(
        self, messages: Sequence[Outgoing], entries: Mapping[int, Entry], refused: Errors
    ) -> None:
        if errors := refused | self._write(dict(enumerate(messages)), entries, self._settings.fifo):
            raise PublishError(
                f"{len(errors):,} of {len(messages):,} not confirmed: {errors[min(errors)]}",
                sorted(errors),
            )

    def _write(
        self, messages: Mapping[int, Outgoing], entries: Mapping[int, Entry], in_order: bool
    ) -> Errors:
        by_queue: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        for at, entry in entries.items():
            by_queue[messages[at].queue][at] = entry
        errors: Errors = {}
        for queue, its_entries in by_queue.items():
            errors |= batches.apply(
                self._service, "send_message_batch", queue, its_entries, in_order=in_order
            )
        return errors


def _original(delivery: Delivery) -> Message:
    return {**delivery.receipt.message, "Body": delivery.body.decode()}


def _fitted(envelope_id: str) -> str:
    if FIFO_ID.fullmatch(envelope_id):
        return envelope_id
    return hashlib.sha256(envelope_id.encode()).hexdigest()


def _is_about_the_message(error: Exception) -> bool:
    return isinstance(error, RefusedError) and any(
        word in error.code for word in ("Invalid", "TooLong")
    )
