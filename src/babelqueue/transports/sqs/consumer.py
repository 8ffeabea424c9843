"""Reserves, renews and settles the messages of one SQS queue."""

import logging
import math
import time
from collections.abc import Sequence

from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import BabelQueueError, LeaseLostError
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sqs.batches import Errors
from babelqueue.transports.sqs.leases import Leases, Receipt, is_stale
from babelqueue.transports.sqs.receiver import Receiver
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import RefusedError, Service
from babelqueue.transports.sqs.snoozing import Copies, Kept, is_snooze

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
        self._copies = Copies(service, queue, self._leases)
        self._kept = Kept(self._leases)
        self._receiver = Receiver(service, queue, self._leases, self._copies)

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        # A FIFO queue may have nothing to give until what is held has been settled.
        self._fifo_held = [receipt for receipt in self._fifo_held if receipt.is_held()]
        if not (reserved := self._take_kept(limit)):
            wait = min(wait, self._kept.seconds_until_due())
            reserved = self._receiver.take(limit, wait, may_overstay=not self._fifo_held)
        if self._is_fifo:
            self._fifo_held += [delivery.receipt for delivery in reserved]
            self._sender.note_origins(reserved)
        return reserved

    def has_backlog(self) -> bool:
        return not self._fifo_held and self._receiver.has_backlog()

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        if errors := self._extend([*held, *self._kept.overdue()]):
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
        snoozed = {at: (each.delivery, each.delay) for at, each in held.items() if is_snooze(each)}
        copied, unsent = self._copies.send(snoozed)
        errors |= unsent
        staying = {
            at: each for at, each in snoozed.items() if at not in copied and at not in errors
        }
        staying |= {
            at: (each.delivery, each.copy.delay)
            for at, each in held.items()
            if each.action is Action.RETRY and each.copy and each.delivery.stays_for_retries
        }
        kept, unhidden = self._kept.keep(staying)
        waiting = {*copied, *unsent, *kept, *unhidden}
        finished = {
            at: each.delivery.receipt
            for at, each in held.items()
            if (each.action in _FINAL and at not in errors) or at in copied
        }
        returning = {
            at: (each.delivery.receipt, self._delay_of(each))
            for at, each in held.items()
            if each.action in (Action.RETRY, Action.RELEASE) and at not in waiting
        }
        failed = unhidden | self._leases.delete(finished) | self._leases.hide(returning)
        for at, error in failed.items():
            errors[at] = self._lease_lost() if is_stale(error) else error
        for at, settlement in held.items():
            if at not in errors or isinstance(errors[at], LeaseLostError):
                settlement.delivery.receipt.void()
        return [Failure(batch[at], errors[at]) for at in sorted(errors)]

    def close(self) -> None:
        self._receiver.close()
        self._kept.give_back()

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

    def _take_kept(self, limit: int) -> list[Delivery]:
        if not (due := self._kept.take_due(limit)):
            return []
        errors = self._extend(due)  # One that fails comes back when its lease expires.
        return [each for at, each in enumerate(due) if at not in errors and each.receipt.is_held()]

    def _extend(self, deliveries: Sequence[Delivery]) -> Errors:
        fresh = time.monotonic() + _FRESH * self._leases.seconds
        due = {
            at: each
            for at, each in enumerate(deliveries)
            if each.receipt.is_held() and each.receipt.expires_at < fresh
        }
        positions = list(due)
        return {positions[at]: error for at, error in self._leases.extend([*due.values()]).items()}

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
