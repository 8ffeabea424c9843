"""Settling and receipts, for a queue whose leases are written in its rows."""

import struct
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import BabelQueueError, BusyError, LeaseLostError, TransportError
from babelqueue.transports.consumer import Consumer

_RECEIPT = struct.Struct(">qq")


class SqlConsumer(Consumer):
    """A receipt starts with a number that finds the row, and the lease that was written there."""

    has_lasting_receipts = True

    def __init__(self, queue: str) -> None:
        self._queue = queue

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        # A transaction for each action: on a full disk, acks must still be able to free space.
        groups = [[each for each in batch if each.action is action] for action in Action]
        failures = []
        for alike in filter(None, groups):
            try:
                errors = self._apply(alike)
            except BabelQueueError as error:
                if self._is_outage(error) and len(alike) == len(batch):
                    raise
                failures += [Failure(each, _refusal(each, error)) for each in alike]
                continue
            if errors:
                failures += [Failure(s, errors[s.delivery]) for s in alike if s.delivery in errors]
        return failures

    def write_receipt(self, delivery: Delivery) -> str:
        return _RECEIPT.pack(*delivery.receipt[:2]).hex()

    def read_receipt(self, text: str) -> Delivery:
        try:
            receipt = _RECEIPT.unpack(bytes.fromhex(text))
        except struct.error as error:
            raise ValueError(error) from None
        if not (delivery := self._leased(*receipt)):
            raise self._lost()
        return delivery

    @abstractmethod
    def _apply(self, alike: Sequence[Settlement]) -> Mapping[Delivery, BabelQueueError]:
        """Commit settlements that share an action. Returns the deliveries that were left out."""

    @abstractmethod
    def _leased(self, row: int, lease: int) -> Delivery | None: ...

    def _is_outage(self, error: BabelQueueError) -> bool:
        """Whether the error is the database's, and says nothing about the settlements."""
        return isinstance(error, BusyError)

    def _lost(self) -> LeaseLostError:
        return LeaseLostError(f"the message is no longer leased from {self._queue!r}")


def _refusal(settlement: Settlement, error: BabelQueueError) -> BabelQueueError:
    if not settlement.copy:
        return error
    return TransportError(f"could not write to {settlement.copy.queue!r}: {error}")
