"""A lease on SQS is a visibility timeout."""

import re
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from babelqueue.core.messages import Delivery
from babelqueue.transports.sqs import batches
from babelqueue.transports.sqs.batches import Errors
from babelqueue.transports.sqs.mapping import Message
from babelqueue.transports.sqs.service import RefusedError, Service
from babelqueue.transports.sqs.settings import MAX_VISIBILITY

_TRAVEL_SECONDS = 15
"""SQS starts a lease before we hear of it, and hears of a change after we ask."""
_STALE = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue")
_WRITTEN = re.compile(r"([0-9]{1,12}):([0-9]{1,12}):([!-~]+)")


class Receipt(Struct):
    message: Message
    """The message as it was received, less its body."""
    received_at: float
    expires_at: float
    """SQS may act on a stale receipt, or pretend to, so we keep the time ourselves."""
    is_copied: bool = False
    """So that a deletion which is tried again makes no second copy."""

    def is_held(self) -> bool:
        return time.monotonic() < self.expires_at

    def void(self) -> None:
        self.expires_at = 0.0

    def longest_visibility(self) -> int:
        """SQS hides a message for at most 12 hours from when it was received."""
        return max(int(self.received_at + MAX_VISIBILITY - _TRAVEL_SECONDS - time.monotonic()), 0)

    def written(self) -> str:
        """With Unix times, which mean the same to another process."""
        offset = time.time() - time.monotonic()
        times = f"{int(self.received_at + offset)}:{int(self.expires_at + offset)}"
        return f"{times}:{self.message['ReceiptHandle']}"

    @classmethod
    def read(cls, text: str) -> "Receipt":
        if not (match := _WRITTEN.fullmatch(text)):
            raise ValueError("not an SQS receipt")
        offset = time.time() - time.monotonic()
        message = {"MessageId": "", "ReceiptHandle": match[3]}
        return cls(message, int(match[1]) - offset, int(match[2]) - offset)


class Leases:
    """Those of one queue."""

    def __init__(self, service: Service, queue: str) -> None:
        self.seconds = service.settings.visibility_timeout
        self._service = service
        self._queue = queue

    def extend(self, deliveries: Sequence[Delivery]) -> Errors:
        """A receipt that SQS calls stale is voided, and not reported as an error."""
        now = time.monotonic()
        terms: dict[int, tuple[Receipt, int]] = {}
        for at, delivery in enumerate(deliveries):
            seconds = min(self.seconds, delivery.receipt.longest_visibility())
            if seconds and now + seconds > delivery.receipt.expires_at:
                terms[at] = delivery.receipt, seconds
        errors = self.hide(terms)
        for at, (receipt, seconds) in terms.items():
            if at not in errors:
                receipt.expires_at = now + seconds
            elif is_stale(errors[at]):
                receipt.void()
                del errors[at]
        return errors

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        """Where this fails, the message comes back when its lease expires."""
        self.hide({at: (d.receipt, 0) for at, d in enumerate(deliveries) if d.receipt.is_held()})

    def hide(self, terms: Mapping[int, tuple[Receipt, int]]) -> Errors:
        entries = {
            at: {"ReceiptHandle": receipt.message["ReceiptHandle"], "VisibilityTimeout": seconds}
            for at, (receipt, seconds) in terms.items()
        }
        return batches.apply(self._service, "change_message_visibility_batch", self._queue, entries)

    def delete(self, receipts: Mapping[int, Receipt]) -> Errors:
        entries = {at: {"ReceiptHandle": r.message["ReceiptHandle"]} for at, r in receipts.items()}
        return batches.apply(self._service, "delete_message_batch", self._queue, entries)


def is_stale(error: Exception) -> bool:
    return isinstance(error, RefusedError) and (error.is_missing or error.code.endswith(_STALE))
