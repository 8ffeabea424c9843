"""Reserves, renews and settles the messages of one SQS queue."""

import logging
import math
import time
from collections.abc import Sequence

from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import BabelQueueError, LeaseLostError
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sqs.leases import Leases, Receipt, is_stale
from babelqueue.transports.sqs.receiver import Receiver
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import RefusedError, Service

log = logging.getLogger("babelqueue.sqs")

_FINAL = (Action.ACK, Action.DEAD_LETTER)
_FRESH = 0.8
"""A lease is not renewed while more than this share of it is left."""


class SqsConsumer(Consumer):
    has_lasting_receipts = True

    def __init__(self, service: Service, sender: Sender, queue: str) -> None:
        self._queue = queue
        self._is_fifo = service.settings.fifo
        self._fifo_held: list[Receipt] = []
        self._sender = sender
        self._leases = Leases(service, queue)
        self._receiver = Receiver(service, queue, self._leases)

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        # A FIFO queue may have nothing to give until what is held has been settled.
        self._fifo_held = [receipt for receipt in self._fifo_held if receipt.is_held()]
        reserved = self._receiver.take(limit, wait, may_overstay=not self._fifo_held)
        if self._is_fifo:
            self._fifo_held += [delivery.receipt for delivery in reserved]
            self._sender.note_origins(reserved)
        return reserved

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        fresh = time.monotonic() + _FRESH * self._leases.seconds
        due = [d for d in held if d.receipt.is_held() and d.receipt.expires_at < fresh]
        if errors := self._leases.extend(due):
            error = errors[min(errors)]
            if not isinstance(error, RefusedError):
                raise error
            # Raising would keep the worker from other messages until these leases expired.
            log.warning("could not renew the lease of %d: %s", len(errors), error)
        return [delivery for delivery in held if not delivery.receipt.is_held()]

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        held = {at: each for at, each in enumerate(batch) if each.delivery.receipt.is_held()}
        errors: dict[int, BabelQueueError] = {
            at: self._lease_lost() for at in range(len(batch)) if at not in held
        }
        dead = {at: each for at, each in held.items() if each.action is Action.DEAD_LETTER}
        errors |= self._sender.dead_letter(dead)
        finished = {
            at: each.delivery.receipt
            for at, each in held.items()
            if each.action in _FINAL and at not in errors
        }
        returning = {
            at: (each.delivery.receipt, self._delay_of(each))
            for at, each in held.items()
            if each.action in (Action.RETRY, Action.RELEASE)
        }
        for at, error in (self._leases.delete(finished) | self._leases.hide(returning)).items():
            errors[at] = self._lease_lost() if is_stale(error) else error
        for at, settlement in held.items():
            if at not in errors or isinstance(errors[at], LeaseLostError):
                settlement.delivery.receipt.void()
        return [Failure(batch[at], errors[at]) for at in sorted(errors)]

    def close(self) -> None:
        self._receiver.close()

    def write_receipt(self, delivery: Delivery) -> str:
        receipt: Receipt = delivery.receipt
        return receipt.written()

    def read_receipt(self, text: str) -> Delivery:
        """SQS gives no body for a receipt, and needs none to settle it."""
        receipt = Receipt.read(text)
        left = min(math.ceil(receipt.expires_at - time.monotonic()), receipt.longest_visibility())
        if left <= 0:
            raise self._lease_lost()
        # SQS confirms a deletion by a stale receipt, but refuses to hide what is not in flight.
        for error in self._leases.hide({0: (receipt, left)}).values():
            raise self._lease_lost() if is_stale(error) else error
        return Delivery(b"", receipt)

    def _delay_of(self, settlement: Settlement) -> int:
        delay = settlement.copy.delay if settlement.copy else settlement.delay
        longest: int = settlement.delivery.receipt.longest_visibility()
        if delay > longest:
            log.warning(
                "a message on %r comes back after %d s, not %g s: the limit on SQS is 12 hours",
                self._queue,
                longest,
                delay,
            )
        return math.ceil(min(delay, longest))

    def _lease_lost(self) -> LeaseLostError:
        return LeaseLostError(
            f"a message on {self._queue!r} was settled already, or its lease expired"
        )
